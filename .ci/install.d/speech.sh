# Piper with one voice, and PyAV to write audio files, for the tests that sell by quantity.
if ! cmp -s tests/pricing/requirements.txt .tools/speech/installed; then
    python3 -m venv --clear .tools/speech
    .tools/speech/bin/pip install -q --no-compile -r tests/pricing/requirements.txt
    voice=en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_UPDATE_CHECK=1 HF_HUB_DISABLE_PROGRESS_BARS=1 \
        .tools/speech/bin/hf download rhasspy/piper-voices "$voice" "$voice.json" \
        --local-dir .tools/speech/voices >/dev/null
    cp tests/pricing/requirements.txt .tools/speech/installed
fi
