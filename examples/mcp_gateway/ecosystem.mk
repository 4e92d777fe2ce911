.PHONY: mcp-peers mcp-gateway mcp-conformance llama

PEERS := examples/mcp_gateway/node_modules/installed

test-core test-long: mcp-peers

# Without npm, the tests that need these servers say so.
mcp-peers: $(if $(shell command -v npm),$(PEERS))

$(PEERS): examples/mcp_gateway/package.json
	cd examples/mcp_gateway && npm install --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error
	@touch $@

mcp-gateway: $(READY) $(PEERS)
	@$(BIN)/python examples/mcp_gateway/compare.py

# Needs Node 22 or later.
mcp-conformance: $(READY) $(PEERS)
	$(BIN)/python -m tests.peers.conformance

# Needs llama-server on the PATH, as from conda-forge's llama.cpp.
llama: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check gguf
	$(BIN)/python -m tests.peers.llama
