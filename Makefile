PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --no-compile
ASV = cd asv_bench && $(abspath $(BIN))/asv

# The tests start hundreds of Python processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow gpu-check lint bench clean

demo: $(VENV)/.installed
	$(BIN)/dask-hybrid demo

# Most tests wait on other processes, so there are more test workers than a small machine has cores.
# A file's tests stay on one worker, which then starts the cluster that they share only once.
test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 3 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-test $(VENV)/sources
	PYTHONPATH=$(abspath $(VENV))/sources $(BIN)/python -m pytest -q -n 2 -m slow $(ARGS)

# It installs nothing, since machines with GPUs are often offline. PYTHON must have the packages.
gpu-check:
	$(PYTHON) -m pytest -q -m gpu
	$(PYTHON) asv_bench/gpu_check.py $(ARGS)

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

# The pip that comes with Python 3.11 takes several times as long to choose versions.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"

# The clients and readers that the file cache's slow tests use. They are large and pin fsspec's
# version, so they are kept apart from what `make test` needs.
$(VENV)/sources: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ \
		adlfs gcsfs huggingface-hub netCDF4 rasterio

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

# s3fs needs an older botocore than moto's boto3 would bring. Told which boto3 suits it, pip does
# not have to try one release after another.
$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(PIP) s3fs
	$(PIP) --editable ".[test]" "boto3<=$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@

$(VENV)/.installed-test-trainers: pyproject.toml | $(BIN)/python
	$(PIP) --editable ".[test-trainers]"
	touch $@
