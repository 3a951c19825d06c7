PYTHON ?= python3
BIN := .venv/bin
# Each test process gets one thread, so that they do not spin against each other.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
# The tests start Python many times, so it keeps its bytecode.
PYTEST := $(ONE_THREAD) PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile

.PHONY: run test test-all lint example setup

run: setup
	@$(BIN)/reasonscope start $(ARGS)

test: setup .venv/.test-tools
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

lint: setup .venv/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

example: setup
	$(BIN)/reasonscope run example --out runs/example
	cp runs/example/results.duckdb reasonscope/example/results.duckdb

setup: .venv/.installed
	@for name in backend precompute; do test -d reasonscope/$$name || { \
		echo "reasonscope/$$name must be a link to ../$$name. Clone with: git clone -c core.symlinks=true"; \
		exit 1; }; done

.venv/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -r requirements.txt
	@touch $@

.venv/.test-tools: tests/requirements.txt tests/setup.sh .venv/.installed
	$(BIN)/pip install --disable-pip-version-check -r tests/requirements.txt
	sh tests/setup.sh
	@touch $@
