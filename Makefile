PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench clean

demo: $(VENV)/.installed
	$(BIN)/dask-hybrid demo

# Most tests wait on other processes, so there are more test workers than a small machine has cores.
test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 3 $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-test $(VENV)/.installed-dev
	cd asv_bench && $(abspath $(BIN))/asv machine --yes >/dev/null
	cd asv_bench && $(abspath $(BIN))/asv run --python=same --show-stderr $(ARGS)

clean:
	rm -rf $(VENV) asv_bench/.asv

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
