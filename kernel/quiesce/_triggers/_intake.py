"""Taking messages from outside into the event log."""

import asyncio
import base64
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from .._storage._inbox import event_key, remember
from .._storage._ledger import Batch
from .._storage._runtime import Runtime, derive_id, logger
from .._storage._state import Reads, Writes, check_key, commit_state
from .._values import _json
from .._values._errors import Conflict, InvalidInput
from .._values._event import Event
from .._values._records import ANY_WORKER, DEAD, EVENTS, SEEN, Dead, Delivery


class Arrival(NamedTuple):
    """If it `may_repeat`, it is dropped when its id has been seen. With a `problem` it becomes a dead letter."""

    event: Event
    may_repeat: bool = False
    problem: str | None = None


def read_payload(payload: bytes) -> tuple[Any, dict[str, str]]:
    """An event's data, and headers to add. JSON is read as JSON, other text as a string, and the rest into base64."""
    try:
        text = payload.decode()
    except UnicodeDecodeError:
        return base64.b64encode(payload).decode(), {"Quiesce-Encoding": "base64"}
    with suppress(InvalidInput):
        return _json.copy(_json.decode(text.removeprefix("\ufeff")), "its data"), {}
    return text or None, {}


def add_event(runtime: Runtime, batch: Batch, event: Event) -> None:
    try:
        _json.check_name(event.subject, "a subject")
        data = msgspec.Raw(_json.encode(event.data, "its data"))
        batch.appends.append((EVENTS, _json.dumps(msgspec.structs.replace(event, data=data))))
    except InvalidInput as error:
        add_dead_letter(runtime, batch, event, ANY_WORKER, f"a message from another client is past a limit: {error}")


def add_dead_letter(runtime: Runtime, batch: Batch, event: Event, handler: str, error: str) -> None:
    id = derive_id(event.id, event.time, handler)
    dead = Dead(None, Delivery(id, event, handler, event.scope), error, runtime.clock())
    batch.puts[DEAD + id] = _json.dumps(dead)
    logger.warning('the event on "%.80s" becomes dead letter %s: %s', event.subject, id, error)


async def admit(runtime: Runtime, arrivals: Sequence[Arrival], key: str, held: Any, becomes: Any) -> bool:
    reads = Reads(runtime.ledger)
    stored, _ = await reads.load(check_key(key), checked=True)
    if stored.get(key) != _json.encode(held):
        return False
    staged = Batch()
    for arrival in await _without_repeats(runtime, arrivals):
        if arrival.may_repeat:
            remember(runtime, staged, SEEN + event_key(arrival.event.id), arrival.event.id)
        if arrival.problem:
            add_dead_letter(runtime, staged, arrival.event, ANY_WORKER, arrival.problem)
        else:
            add_event(runtime, staged, arrival.event)

    async def commit(batch: Batch) -> None:
        batch.puts.update(staged.puts)
        batch.appends += staged.appends
        await runtime.commit(batch)

    writes: Writes = {key: [("put", msgspec.Raw(_json.encode(becomes)))]}
    try:
        await commit_state(runtime, commit, reads, writes, replaced=[key])
    except Conflict:
        return False
    return True


async def _without_repeats(runtime: Runtime, arrivals: Sequence[Arrival]) -> list[Arrival]:
    ids = list({arrival.event.id: None for arrival in arrivals if arrival.may_repeat})
    found = await asyncio.gather(*(runtime.ledger.get(SEEN + event_key(id)) for id in ids))
    seen = {id for id, stored in zip(ids, found, strict=True) if stored.value is not None}
    new = []
    for arrival in arrivals:
        if arrival.may_repeat and arrival.event.id in seen:
            continue
        seen.add(arrival.event.id)
        new.append(arrival)
    return new
