CONTRIB := $(notdir $(patsubst %/pyproject.toml,%,$(wildcard contrib/*/pyproject.toml)))

.PHONY: test-contrib lint-contrib
test: test-contrib
lint: lint-contrib

# Each is installed on its own, so that it is found by its entry point and the other tests do not meet it.
test-contrib: $(READY)
	set -e; for name in $(CONTRIB); do \
		$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --upgrade --target $(VENV)/contrib/$$name contrib/$$name; \
		export PYTHONPATH=$(abspath $(VENV))/contrib/$$name; $(BIN)/quiesce check $$name; $(BIN)/pytest -q contrib/$$name; \
	done

lint-contrib: $(READY)
	$(BIN)/mypy $(wildcard contrib/*/src/*)
