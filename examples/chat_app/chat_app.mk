.PHONY: chat-app chat-clients bench-streams

CLIENTS := tests/plugins/chat/clients/node_modules/installed
PAGE := examples/chat_app/page

chat-app: $(READY) $(PAGE)/node_modules/installed
	$(BIN)/quiesce new chat-hook --force $(PAGE)
	cd $(PAGE) && npm run --silent build
	$(BIN)/uvicorn app:app --app-dir examples/chat_app --timeout-graceful-shutdown 2

test-core test-long: chat-clients

# Without npm, the tests that need these clients say so.
chat-clients: $(if $(shell command -v npm),$(CLIENTS))

%/node_modules/installed: %/package.json
	cd $* && npm install --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error
	@touch $@

bench-streams: $(INSTALLED)
	@$(BIN)/python tests/benchmarks/streams.py $(ARGS)
