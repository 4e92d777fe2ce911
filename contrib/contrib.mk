CONTRIB := $(notdir $(patsubst %/pyproject.toml,%,$(wildcard contrib/*/pyproject.toml)))
EPISODES ?= ../shared/data/recorded/episodes.jsonl
ADAPTERS := PYTHONPATH=$(subst $() ,:,$(abspath $(wildcard contrib/*/src)))

.PHONY: test-contrib lint-contrib kill-adapters bench-adapters
test: test-contrib
lint: lint-contrib

test-contrib: $(READY)
	@$(MAKE) --no-print-directory --jobs 2 --output-sync $(CONTRIB:%=test-contrib-%)

# Each is installed on its own, so that it is found by its entry point and the other tests do not meet it.
test-contrib-%: export PYTHONPATH = $(abspath $(VENV))/contrib/$*
test-contrib-%:
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --upgrade --target $(PYTHONPATH) contrib/$*
	$(if $(shell grep -F entry-points.quiesce contrib/$*/pyproject.toml),$(BIN)/quiesce check $*)
	$(BIN)/pytest -q contrib/$*

lint-contrib: $(READY)
	$(BIN)/mypy $(wildcard contrib/*/src/*)

# The tests play one episode for each framework. This plays all, or some, as in: make kill-adapters ARGS="--every 10"
kill-adapters: $(VENV)/dbos
	set -e; for engine in pydantic_ai openai_agents langchain dbos; do \
		$(ADAPTERS) $(BIN)/python -m tests.plugins.adapters.kills $$engine $(EPISODES) $(ARGS); \
	done

bench-adapters: $(VENV)/dbos
	@$(ADAPTERS) $(BIN)/python tests/benchmarks/adapters.py $(ARGS)

$(VENV)/dbos: $(READY)
	@$(call install,dbos==3.9.0)
	@touch $@
