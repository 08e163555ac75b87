sh .ci/python312.sh sdk tests/sdk/requirements.txt
