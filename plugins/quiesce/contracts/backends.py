"""The names for the author of a model backend. Their code is in `quiesce.shared.backends`."""

from quiesce.shared.backends import Conversations, WireTools, read_key, refusal

__all__ = ["Conversations", "WireTools", "read_key", "refusal"]
