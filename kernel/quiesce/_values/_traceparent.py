"""W3C trace context, which travels in an event's headers so that any worker can go on with the trace."""

import re
from collections.abc import Mapping
from hashlib import blake2b

_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})(?P<span>[0-9a-f]{16})"
    r"-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)
_TRACESTATE = re.compile(r"[ -~]{1,512}")


def trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The `traceparent` and `tracestate` among any headers, a CloudEvent's too. Empty if there is no valid one."""
    lowered = {name.lower(): value.strip() for name, value in headers.items()}
    for prefix in ("", "ce-"):
        parent = _TRACEPARENT.fullmatch(lowered.get(f"{prefix}traceparent", ""))
        if parent is None or (parent["version"] == "00" and parent["more"]):
            continue
        found = {"traceparent": f"00-{parent['trace']}-{parent['span']}-{parent['flags']}"}
        state = lowered.get(f"{prefix}tracestate", "")
        if _TRACESTATE.fullmatch(state):
            found["tracestate"] = state
        return found
    return {}


def span_of_turn(turn: str) -> str:
    """The id, in hex, of the span of a turn whose event has a `traceparent`."""
    return blake2b(turn.encode(), digest_size=8).hexdigest()


def passed_on(headers: Mapping[str, str], turn: str) -> dict[str, str]:
    """The headers for an event that a turn causes: the same trace, with that turn as the parent."""
    found = trace_headers(headers)
    if found:
        version, trace, _, flags = found["traceparent"].split("-")
        found["traceparent"] = f"{version}-{trace}-{span_of_turn(turn)}-{flags}"
    return found
