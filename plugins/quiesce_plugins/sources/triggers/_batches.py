"""Gathering a trigger's events into one, by count and by time."""

import msgspec

from quiesce import Event, Turn
from quiesce.contracts.control import Timers
from quiesce.lowlevel import trace_headers

from ._entry import SETTLED, Entry, key_of, literal

_LARGEST = 4 << 20  # bytes of JSON in one batch


class _Open(msgspec.Struct):
    token: str
    entry: Entry
    count: int = 0
    size: int = 0


class Batches:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers

    async def add(self, turn: Turn, entry: Entry, event: Event) -> bool:
        """True if the event fills its batch, which is then delivered."""
        assert entry.batch
        key = key_of("batch", entry, event)
        size = len(msgspec.json.encode(event))
        batch = await turn.state.get(key, type=_Open)
        if batch and batch.size + size > _LARGEST:
            await self._deliver(turn, key, batch)
            batch = None
        if batch is None:
            batch = _Open(turn.new_id(), entry)
            await self._timers.set(turn, key, SETTLED, (key, batch.token), after=entry.batch.seconds)
        turn.state.put(f"{key}/{batch.count}", [event])  # as deep as it will lie, so that it alone can be refused
        batch.count = batch.count + 1
        batch.size = batch.size + size
        turn.state.put(key, batch)
        is_full = batch.count >= entry.batch.size
        if is_full:
            await self._deliver(turn, key, batch)
        return is_full

    async def time_is_up(self, turn: Turn, key: str, token: str) -> str:
        batch = await turn.state.get(key, type=_Open)
        if batch is None or batch.token != token:
            return "the batch has been delivered"
        await self._deliver(turn, key, batch)
        return "fired"

    async def _deliver(self, turn: Turn, key: str, batch: _Open) -> None:
        keys = [f"{key}/{number}" for number in range(batch.count)]
        events = [event for each in keys for event in await turn.state.get(each, [], type=list[Event])]
        for each in (key, *keys):
            turn.state.delete(each)
        await self._timers.cancel(turn, key)
        if not events:  # they have been erased
            return
        first = events[0]
        depth = max(event.depth for event in events)
        trigger = batch.entry.trigger()
        templates = {name: getattr(batch.entry, name) for name in ("session", "scope", "reply")}
        filled = {name: literal(first.render(template)) for name, template in templates.items() if template}
        whole = Event(
            first.subject, events, batch.token, first.time, first.id, depth, first.scope, trace_headers(first.headers)
        )
        turn.deliver(msgspec.structs.replace(trigger, **filled), whole)
