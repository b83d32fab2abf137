# Each target builds .venv if it is missing, and the extension if it is stale.

PYTHON ?= python3
# The release that the tests are run with. Any later one will do.
TORCH ?= torch==2.16.0
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py $(wildcard csrc/*.cpp csrc/*.h csrc/kernels/*.h)

.PHONY: demo test lint bench test-gpu bench-gpu

demo: $(VENV)/.built
	$(BIN)/simkernels demo

test: $(VENV)/.dev $(VENV)/.built
	$(BIN)/pytest -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev $(VENV)/.built
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest benchmarks/test_speed.py -n auto --compile-only
	$(BIN)/pytest benchmarks
	$(BIN)/python -m benchmarks.report --write

# These two install and build nothing, so that they run on a GPU machine with no network.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

test-gpu:
	SIMKERNELS_TEST=cuda $(GPU_PYTHON) -m pytest -n auto --maxprocesses 8

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu

include tests/native/checks.mk

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml $(SOURCES) | $(BIN)/pip
	rm -f simkernels/backends/cpu/*.so
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@ $(VENV)/.built
