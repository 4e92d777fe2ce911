"""What model backends share: the mending of a conversation and its tools, keys, and the meaning of a refusal."""

from ._conversation import Answered, Conversations
from ._refusals import read_key, refusal
from ._tools import WireTools

__all__ = ["Answered", "Conversations", "WireTools", "read_key", "refusal"]
