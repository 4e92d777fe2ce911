"""What model backends share: the mending of a conversation and its tools, keys, and the meaning of a refusal."""

from ._batches import batch_client, read_results
from ._conversation import Answered, Conversations
from ._counted import counted_request, is_counted
from ._estimate import estimate_body, estimate_tokens, estimate_usage, tokens_of
from ._refusals import (
    NO_STATUS,
    SAFETY_STOPS,
    meaning_of,
    read_key,
    reason_for_refusing,
    refusal,
    status_of,
    window_filled,
)
from ._sdk import SdkClient, malformed
from ._tools import WireTools

__all__ = [
    "NO_STATUS",
    "SAFETY_STOPS",
    "Answered",
    "Conversations",
    "SdkClient",
    "WireTools",
    "batch_client",
    "counted_request",
    "estimate_body",
    "estimate_tokens",
    "estimate_usage",
    "is_counted",
    "malformed",
    "meaning_of",
    "read_key",
    "read_results",
    "reason_for_refusing",
    "refusal",
    "status_of",
    "tokens_of",
    "window_filled",
]
