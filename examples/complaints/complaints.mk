.PHONY: complaints kill-brokers bench-brokers

complaints: $(READY)
	@$(BIN)/python examples/complaints/run.py

kill-brokers: $(READY)
	QUIESCE_LONG=1 $(BIN)/pytest --timeout 3600 tests/plugins/sources/test_brokers.py -k 100000

bench-brokers: $(READY)
	@$(BIN)/python -m tests.benchmarks.brokers $(ARGS)
