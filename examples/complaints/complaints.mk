.PHONY: complaints kill-brokers bench-brokers

complaints: $(READY)
	@$(BIN)/python examples/complaints/run.py

kill-brokers: $(READY)
	QUIESCE_LONG=1 $(BIN)/pytest --timeout 7200 tests/plugins/sources/test_brokers.py -k "100000$(if $(ONLY), and $(ONLY))"

bench-brokers: $(READY)
	@$(BIN)/python -m tests.benchmarks.brokers $(ARGS)
