PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
ASV = cd asv_bench && $(abspath $(BIN))/asv

.PHONY: demo test test-slow lint bench clean

demo: $(VENV)/.installed
	$(BIN)/dask-hybrid demo

# Most tests wait on other processes, so there are more test workers than a small machine has cores.
test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 3 -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-test $(VENV)/.installed-dev
	$(ASV) machine --yes >/dev/null
	$(ASV) run --python=same --set-commit-hash=HEAD --show-stderr $(ARGS)
	$(ASV) publish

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
