"""How a story puts things."""

from typing import Any

from .._values import _json
from ..admin import SessionStatus, SessionWait

_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))
_LONGEST = 160


def span(seconds: float) -> str:
    for unit, length in _UNITS:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{round(seconds, 2):g} s"


def brief(value: Any) -> str:
    text = _json.dumps(value).decode()
    if len(text) > _LONGEST:
        return text[:_LONGEST] + "..."
    return text


def what_holds(status: SessionStatus) -> str:
    who = f'session "{status.name}" ({status.handler})'
    if status.waits:
        return f"{who} waits for {' and '.join(map(_awaited, status.waits))}"
    return f"{who} does not end: it is running, or no worker has its handler"


def _awaited(wait: SessionWait) -> str:
    if wait.kind == "key":
        return f'the key "{wait.key}"'
    return f"{wait.kind} {wait.about}".strip()
