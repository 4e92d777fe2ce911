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
# How a session's record begins. Only a `Progress` has the second part.
_START = re.compile(
    rb'\{"type":"\w+","head":(?P<head>\[\d+,\d+,(?:null|"(?:[^"\\]|\\.)*")\])'
    rb'(?:,"since":(?P<since>\d+),"turn":"(?P<turn>\w*))?'
)


class Unreadable(Event, frozen=True):
    """Its data is the whole record, as text."""


def stand_in_event(record: bytes) -> Event:
    fields: dict[str, Any] = {"id": _json.digest(record), "subject": "unreadable"}
    fields |= _readable(record, "id", "subject", "scope")
    return Unreadable(**fields, data=record.decode(errors="backslashreplace"))


def stand_in_delivery(record: bytes) -> Delivery:
    event = stand_in_event(record)
    known = _readable(record, "handler", "scope", "trigger", "reply", "reply_key")
    return Delivery(**{"id": event.id, "event": event, "handler": ANY_WORKER, **known})


def _stand_in_session(record: bytes) -> Progress | Edge:
    start = _START.match(record)
    if not start:
        raise msgspec.DecodeError(f"a record of this session is damaged: {record[:80]!r}")
    head = _json.decode(start["head"], Head)
    if start["since"]:
        return Progress(head, int(start["since"]), start["turn"].decode(), Status(), nonce=UNREADABLE)
    event = stand_in_event(record)
    turn = TurnRecord(
        id=event.id,
        number=head.turns,
        handler="",
        event=event,
        status="failed",
        time=0.0,
        scope=head.scope,
        error=UNREADABLE,
    )
    return Edge(head, turn)


def with_positions(record: bytes, head: Head, since: int) -> bytes:
    """A session record for another ledger. The rest of it passes as it is, since it may not be readable."""
    start = _START.match(record)
    assert start
    through_head = record[: start.start("head")] + _json.dumps(head)
    if start["since"] is None:
        return through_head + record[start.end("head") :]
    return through_head + b',"since":%d' % since + record[start.end("since") :]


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
