"""What an attempt did, in enough detail to show it and to run it again."""

from collections.abc import Mapping
from typing import Any

import msgspec

from . import _json
from ._event import Event
from ._records import Effect, Entry, Wait, Write


class TracedCall(msgspec.Struct):
    """`digest` is of the arguments as the caller gave them. A call that the journal answered has no times."""

    id: str
    parent: str
    name: str
    kind: str
    effect: Effect
    args: msgspec.Raw
    digest: str
    start: float | None = None
    end: float | None = None
    place: str | None = None  # the file and line at which it raised


class Trace(msgspec.Struct):
    """One attempt of a turn. `journal` holds the outcomes of its calls, and `reads` the JSON of each key it read."""

    session: str
    turn: str
    number: int
    scope: str | None
    start: float
    end: float
    options: dict[str, Any]
    context: dict[str, Any]
    calls: list[TracedCall]
    journal: list[Entry]
    reads: dict[str, str | None]
    scans: list[str]
    writes: dict[str, list[Write]]
    events: list[Event]
    error: str | None = None  # that the handler raised, or that stopped it
    waits: list[Wait] = []  # that it was parked on


def fingerprint(args: Mapping[str, Any]) -> tuple[msgspec.Raw, str]:
    """The arguments as they are now, and their digest."""
    try:
        return msgspec.Raw(_json.dumps(args)), _json.digest(_json.canonical(args))
    except (TypeError, ValueError, RecursionError):  # a keyed call may pass anything, and tracing must not fail it
        return msgspec.Raw(b"{}"), ""
