"""What model backends share: the mending of a conversation and its tools, keys, and the meaning of a refusal."""

from ._conversation import Answered, Conversations
from ._estimate import estimate_tokens, estimate_usage
from ._refusals import NO_STATUS, meaning_of, read_key, reason_for_refusing, refusal, status_of, window_filled
from ._sdk import SdkClient, malformed
from ._tools import WireTools

__all__ = [
    "NO_STATUS",
    "Answered",
    "Conversations",
    "SdkClient",
    "WireTools",
    "estimate_tokens",
    "estimate_usage",
    "malformed",
    "meaning_of",
    "read_key",
    "reason_for_refusing",
    "refusal",
    "status_of",
    "window_filled",
]
