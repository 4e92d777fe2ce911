PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed
READY := $(VENV)/ready
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-long lint w1 simulate

demo: $(INSTALLED)
	@$(BIN)/python examples/triage/demo.py $(if $(PAYLOAD),"$(PAYLOAD)")
	@$(BIN)/python examples/research/compare.py

test: $(READY)
	$(BIN)/pytest -n auto --dist worksteal

test-long: $(READY)
	QUIESCE_LONG=1 $(BIN)/pytest -n auto --dist worksteal --timeout 3600

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: $(INSTALLED)
	$(BIN)/quiesce simulate --turns 1000000

w1: $(INSTALLED)
	$(BIN)/python tests/benchmarks/w1.py --durable --turns 200
	$(BIN)/python tests/benchmarks/w1.py --durable --turns 200 --effect once
	$(BIN)/python tests/benchmarks/w1.py --durable --turns 100 --history 99
	$(BIN)/python tests/benchmarks/w1.py --durable --turns 500 --concurrency 500 --latency-ms 50

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "quiesce needs Python 3.11+: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(READY): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[all]' --group dev
	@touch $@

-include contrib/contrib.mk examples/*/*.mk
