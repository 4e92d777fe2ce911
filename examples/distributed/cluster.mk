.PHONY: cluster chaos nats-benchmark bench-distributed

cluster: $(INSTALLED) nats-server
	@$(BIN)/python examples/distributed/run.py

chaos: $(READY) nats-server
	QUIESCE_LONG=1 $(BIN)/pytest -s --timeout 3600 tests/kernel/drivers/nats/test_chaos.py tests/kernel/drivers/nats/test_network_faults.py

nats-benchmark: $(READY) nats-server
	$(BIN)/python -m tests.benchmarks.nats_turns
	$(BIN)/python -m tests.benchmarks.nats_costs

bench-distributed: $(READY) nats-server
	@$(BIN)/python -m tests.benchmarks.race $(ARGS)
