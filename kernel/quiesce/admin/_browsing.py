"""Finding a place in a long log, and hearing which logs have grown."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio.lowlevel
import msgspec

from .._kernel import Kernel, core_of
from .._storage._ledger import Ledger, Record
from .._triggers._router import routed_id
from .._values._decoding import decode_event
from .._values._event import Event
from .._values._records import CURSOR, ENDED, EVENTS, SESSION, TurnRecord
from ._census import logs_under

Placed = TypeVar("Placed", Record, TurnRecord)
_PAGE = 200


class LoggedEvent(msgspec.Struct, frozen=True):
    position: int
    event: Event
    routed: bool

    def turn_for(self, trigger: str) -> str:
        """The id that routing gives the turn, or the dead letter, which a trigger makes of it."""
        return routed_id(self.event, trigger)


async def events(kernel: Kernel, *, before: int | None = None, limit: int = 50) -> list[LoggedEvent]:
    """The event log, newest first. Give the last one's position as `before` to read on."""
    ledger = core_of(kernel).runtime.ledger
    page = await ledger.read_back(EVENTS, before, limit)
    cursor = int((await ledger.get(CURSOR)).value or 0)
    return [LoggedEvent(each.position, decode_event(each.value), each.position <= cursor) for each in page]


async def causes(kernel: Kernel, event: Event, *, within: int | None = None) -> list[Event]:
    """The events that led to one, oldest first, as far back as the log holds them, or `within` so many before it."""
    ledger = core_of(kernel).runtime.ledger
    chain: list[Event] = []
    before = None
    passed = 0
    if within and event.cause:
        before = 1 + await _last_event_by(ledger, event.time)
    while event.cause and not (within and passed >= within):
        page = await ledger.read_back(EVENTS, before, _PAGE)
        if not page:
            break
        before = page[-1].position
        passed = passed + len(page)
        for earlier in (decode_event(record.value) for record in page):
            if earlier.id == event.cause and earlier.depth < event.depth:
                chain.append(earlier)
                event = earlier
        await anyio.lowlevel.checkpoint()
    return chain[::-1]


async def _last_event_by(ledger: Ledger, time: float) -> int:
    def is_earlier(record: Record) -> bool:
        return decode_event(record.value).time <= time

    return await _bisect(ledger, EVENTS, lambda after: ledger.read(EVENTS, after, 1), is_earlier)


async def seek_turn(kernel: Kernel, session: str, is_earlier: Callable[[TurnRecord], bool]) -> int:
    """The position to give `history` as `after`, to pass over a session's earlier turns. It reads only a few."""
    ledger = core_of(kernel).runtime.ledger
    return await _bisect(ledger, SESSION + session, lambda at: kernel.history(session, after=at, limit=1), is_earlier)


async def _bisect(
    ledger: Ledger,
    log: str,
    first_after: Callable[[int], Awaitable[list[Placed]]],
    is_earlier: Callable[[Placed], bool],
) -> int:
    """The position of the last that is earlier, or 0. Positions have wide gaps, so it also looks at the very next."""
    last = await ledger.last(log)
    low = 0
    high = last.position if last else 0
    while True:
        following = await first_after(low)
        if not following or not is_earlier(following[0]):
            return low
        low = following[0].position
        middle = (low + max(high, low)) // 2
        found = await first_after(middle)
        if found and is_earlier(found[0]):
            low = found[0].position
        else:
            high = middle


def session_names(kernel: Kernel) -> AsyncIterator[str]:
    """Of every session that has a log, without reading one. Some may have been removed, and are "empty"."""
    return logs_under(core_of(kernel).runtime.ledger, SESSION)


@asynccontextmanager
async def watch_endings(kernel: Kernel, receive: Callable[[str], None]) -> AsyncIterator[None]:
    """Pass on the session of each turn that ends, on any worker. Any of these may be lost."""
    async with core_of(kernel).runtime.bus.subscribe(ENDED, lambda name: receive(name.decode())):
        yield
