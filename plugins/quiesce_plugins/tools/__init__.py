"""What a turn can call: files, a shell and the web, MCP servers, typed stores, and the catalogue of them all."""
