.PHONY: cluster chaos nats-benchmark

cluster: $(READY)
	@$(BIN)/python examples/distributed/run.py

chaos: $(READY)
	QUIESCE_LONG=1 $(BIN)/pytest -s --timeout 3600 tests/kernel/drivers/nats/test_chaos.py

nats-benchmark: $(READY)
	$(BIN)/python -m tests.benchmarks.nats_turns
