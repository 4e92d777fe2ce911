PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed
READY := $(VENV)/ready
GET_NATS_SERVER := $(BIN)/python tests/get_nats_server.py $(BIN)
export PATH := $(BIN):$(PATH)

# Shows a short line for each package in place of pip's pages. Errors pass through, and pipefail keeps pip's status.
SHELL := bash
install = set -o pipefail; $(BIN)/python -u -m pip install --disable-pip-version-check $(1) | while read -r verb name _; \
	do case $$verb in Collecting) echo "  fetching $${name%%[<>=!~]*}";; \
	Installing) [ $$name != collected ] || echo "  unpacking and compiling";; esac; done

.PHONY: dockerfile-linter demo nats-server test test-core test-long lint api pins bench bench-scale soak simulate reruns bench-growth bench-wide

demo: $(INSTALLED)
	@$(BIN)/python examples/triage/demo.py $(if $(PAYLOAD),"$(PAYLOAD)")
	@$(BIN)/python examples/research/compare.py

nats-server: $(INSTALLED)
	@$(GET_NATS_SERVER)

test: test-core

# Without npm, the test that needs it says so.
test-core test-long: dockerfile-linter
dockerfile-linter: $(if $(shell command -v npm),tests/plugins/ops/linter/node_modules/installed)

# Without a server the other tests still run. Those on NATS then skip, or in CI fail.
# Many tests wait for leases and processes, so there are more runners than cores.
test-core: $(READY)
	-@$(GET_NATS_SERVER)
	$(BIN)/pytest -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --dist worksteal

test-long: $(READY) nats-server
	QUIESCE_LONG=1 $(BIN)/pytest -n auto --dist worksteal --timeout 3600

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: $(READY)
	$(BIN)/python -m tests.api_reference

# The versions that CI installs. Those that are pinned already stay, unless ARGS is --upgrade.
pins: $(READY)
	@$(call install,uv)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra all --group dev pyproject.toml --output-file .ci/constraints.txt $(ARGS)

# To go on from a seed: make simulate SEED=4000
SEED ?= 0
TURNS ?= 1000000
PROCESSES ?= $(shell getconf _NPROCESSORS_ONLN)
simulate: $(INSTALLED)
	$(BIN)/quiesce simulate --generated --turns $(TURNS) --seed $(SEED) --processes $(PROCESSES)
	$(BIN)/quiesce simulate --kernel --turns $$(($(TURNS) / 20)) --seed $(SEED) --processes $(PROCESSES)

reruns: $(READY)
	$(BIN)/python -m tests.benchmarks.reruns $(ARGS)

# Each takes its script's flags, as in: make bench ARGS="--only w1 --rounds 5"
bench: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/bench.py $(ARGS)

bench-scale: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/scale.py $(ARGS)

bench-growth: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/growth.py $(ARGS)

bench-wide: nats-server
	@$(BIN)/python -m tests.benchmarks.wide $(ARGS)

soak: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/soak.py $(ARGS)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "quiesce needs Python 3.11+: set PYTHON=...")'
	@echo "Installing quiesce in $(VENV). This happens once, and takes a minute or two."
	@$(PYTHON) -m venv $(VENV)
	@$(call install,--editable .)
	@touch $@

$(READY): $(INSTALLED)
	@echo "Installing the extras and the tools for development in $(VENV). This happens once."
	@$(call install,'pip>=25.1')
	@$(call install,--editable '.[all]' --group dev)
	@touch $@

-include contrib/contrib.mk tests/benchmarks/postgres.mk examples/*/*.mk
