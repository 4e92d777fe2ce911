PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed
READY := $(VENV)/ready
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-long lint bench bench-scale soak simulate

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

# Each takes its script's flags, as in: make bench ARGS="--only w1 --rounds 5"
bench: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/bench.py $(ARGS)

bench-scale: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/scale.py $(ARGS)

soak: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/soak.py $(ARGS)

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
