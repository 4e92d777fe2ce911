"""The Anthropic backend."""
