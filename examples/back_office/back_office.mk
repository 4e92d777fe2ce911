.PHONY: back-office

back-office: $(INSTALLED) nats-server
	@$(BIN)/python examples/back_office/run.py
