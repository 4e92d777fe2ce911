"""Reading stored records. One that cannot be read yields a stand-in, so that it stops nothing but its own turn."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from . import _json
from ._event import Event
from ._records import ANY_WORKER, Delivery, Edge, EdgeHead, Head, Progress, Status, TurnRecord

UNREADABLE = "it was stored in a form that cannot be read back"
_START = re.compile(rb'\{"type":"\w+","head":(\[\d+,\d+,(?:null|"(?:[^"\\]|\\.)*")\])(?:,"since":(\d+),"turn":"(\w*))?')


class Unreadable(Event, frozen=True):
    """Its data is the whole record, as text."""


def stand_in_event(record: bytes) -> Event:
    known, text = _readable(record, "id", "subject", "scope"), record.decode(errors="backslashreplace")
    return Unreadable(**{"id": _json.digest(record), "subject": "unreadable", **known, "data": text})


def stand_in_delivery(record: bytes) -> Delivery:
    event, known = stand_in_event(record), _readable(record, "handler", "scope", "trigger", "reply", "reply_key")
    return Delivery(**{"id": event.id, "event": event, "handler": ANY_WORKER, **known})


def _stand_in_session(record: bytes) -> Progress | Edge:
    if not (start := _START.match(record)):
        raise msgspec.DecodeError(f"a record of this session is damaged: {record[:80]!r}")
    head = _json.decode(start[1], Head)
    if start[2]:
        return Progress(head, int(start[2]), start[3].decode(), Status(), nonce=UNREADABLE)
    event = stand_in_event(record)
    return Edge(head, TurnRecord(event.id, head.turns, "", event, "failed", 0.0, head.scope, error=UNREADABLE))


def with_positions(record: bytes, head: Head, since: int) -> bytes:
    """A session record for another ledger. The rest of it passes as it is, since it may not be readable."""
    start = _START.match(record)
    assert start
    after_head = record[start.end(1) :] if start[2] is None else b',"since":%d%b' % (since, record[start.end(2) :])
    return record[: start.start(1)] + _json.dumps(head) + after_head


def _readable(record: bytes, *names: str) -> dict[str, Any]:
    with suppress(ValueError):
        fields = _json.decode(record, dict[str, msgspec.Raw])
        return {name: _json.decode(fields[name], str | None) for name in names if name in fields}
    return {}


def decoder(kind: Any, stand_in: Callable[[bytes], Any]) -> Callable[[bytes], Any]:
    exact = msgspec.json.Decoder(kind).decode

    def decode(record: bytes) -> Any:
        try:
            return exact(record)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return stand_in(record)

    return decode


decode_event: Callable[[bytes], Event] = decoder(Event, stand_in_event)
decode_delivery: Callable[[bytes], Delivery] = decoder(Delivery, stand_in_delivery)
decode_session: Callable[[bytes], Progress | Edge] = decoder(Progress | Edge, _stand_in_session)
decode_head: Callable[[bytes], Progress | Edge | EdgeHead] = decoder(Progress | EdgeHead, _stand_in_session)
