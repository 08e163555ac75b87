PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start many gateways, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench soak

demo: .venv/installed
	$(BIN)/ce-gateway demo

test: .venv/installed-dev
	sh .ci/python312.sh sdk tests/sdk/requirements.txt
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	sh .ci/python312.sh mitmproxy benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@
