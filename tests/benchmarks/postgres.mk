.PHONY: chaos-postgres bench-postgres kill-postgres

chaos-postgres: $(READY)
	QUIESCE_LONG=1 $(BIN)/pytest -s --timeout 3600 tests/kernel/drivers/postgres/test_chaos.py

bench-postgres: $(READY)
	@$(BIN)/python -m tests.benchmarks.race.postgres $(ARGS)

kill-postgres: $(READY)
	@$(BIN)/python -m tests.benchmarks.postgres_kills $(ARGS)
