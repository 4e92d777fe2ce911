"""Who goes first on a key that many want. It bounds lost work and no more: correctness rests on the swap alone.

Writers in one process stand in line, and a turn that has lost keeps its place while it runs again. If it still loses,
its rivals are in other processes, so it tells them over the bus, and they give way.
"""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from random import Random

from .._values import _json
from .._values._errors import InvalidInput
from .._values._records import INSISTING, version_key, version_keys_above
from ._bus import Bus
from ._paging import span_named
from ._waking import POLL, Latch, Signal

logger = logging.getLogger("quiesce")
Ticket = tuple[int, str]  # a number above any that its kernel had heard, and that kernel. The lowest goes first.
_FIRST_HOLD = 1.0  # it grows each time that it proves too short
_LOSSES_BEFORE_TELLING = 3
_TOO_LONG = 5.0
_HEEDED_FOR = 10 * POLL  # a notice is repeated for as long as it stands


class Lines:
    """One kernel's lines, and the notices that it has heard."""

    def __init__(self, bus: Bus, id: str, random: Random) -> None:
        self.bus, self.id, self.random = bus, id, random
        self.loop = asyncio.get_running_loop()
        self.last: dict[str, Latch] = {}  # by name; set once the last in its line has left
        self.notices: dict[Ticket, tuple[set[str], float]] = {}  # the names, and until when
        self.highest = 0
        self.warned = "", 0.0
        self.heard = Signal()

    def hear(self, payload: bytes) -> None:
        with suppress(InvalidInput):
            ticket, names = _json.decode(payload, tuple[Ticket, set[str]])
            now, self.highest = self.loop.time(), max(self.highest, ticket[0])
            self.notices = {each: notice for each, notice in self.notices.items() if notice[1] > now and each != ticket}
            if names and ticket[1] != self.id:
                self.notices[ticket] = names, now + _HEEDED_FOR
            self.heard.fire()

    async def give_way(self, *names: str) -> None:
        """Wait for whoever has lost on some names, without standing in their lines."""
        if not self.last and not self.notices:
            return
        touched = {*names, *(above for name in names for above in version_keys_above(name))}
        for last in [self.last[name] for name in sorted(touched) if name in self.last]:
            await last.wait()
        while self.notices and self.outranked(touched, None):
            await self.heard.next.wait(POLL)

    def outranked(self, names: set[str], mine: Ticket | None) -> bool:
        standing = (
            ticket for ticket, (wanted, until) in self.notices.items() if until > self.loop.time() and wanted & names
        )
        return any(mine is None or ticket < mine for ticket in standing)


class Place:
    """One writer's place in the lines of some keys. A name that ends with a slash is a collection."""

    def __init__(self, lines: Lines, who: str) -> None:
        self.losses = 0
        self._lines, self._who = lines, who
        self._names: set[str] = set()
        self._queued: set[str] = set()
        self._hold = _FIRST_HOLD
        self._left: Latch | None = None  # while it is in line
        self._ticket: Ticket | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    async def take(self, names: Collection[str]) -> bool:
        """Wait to be first, and say if any was ahead. Once first it queues no more, or two could deadlock."""
        lines, ahead = self._lines, list[Latch]()
        self._names.update(map(_whole, names))
        touched = {*_lines_of(self._names), *(above for name in self._names for above in version_keys_above(name))}
        slow = lines.loop.call_later(_TOO_LONG, self._warn, f"has waited {_TOO_LONG:g} s for other writers of", names)
        try:
            if self._left is None:
                ahead = [lines.last[name] for name in touched if name in lines.last]
                self._left, self._queued = Latch(), _lines_of(self._names)
                lines.last.update(dict.fromkeys(self._queued, self._left))
                for earlier in ahead:
                    await earlier.wait()
            began = lines.loop.time()
            while lines.notices and lines.outranked(touched, self._ticket):
                if lines.loop.time() - began > _FIRST_HOLD and not self._ticket:  # or it could give way for ever
                    self._tell()
                await lines.heard.next.wait(POLL)
        except BaseException:
            self.leave()
            raise
        finally:
            slow.cancel()
        if "hold" not in self._timers:
            self._timers["hold"] = lines.loop.call_later(self._hold, self._overstay)
        return bool(ahead)

    async def lose(self, changed: Collection[str], needed: Collection[str] = ()) -> None:
        """Count a loss over the `changed` names, and return once it is worth trying again."""
        self.losses += 1
        if not _lines_of([*changed, *needed]) <= self._queued:
            self.leave()
        await self.take([*changed, *needed])
        if self.losses >= _LOSSES_BEFORE_TELLING and not self._ticket and self._names:
            self._warn(f"has lost {self.losses} times, so other writers now give way to it, on", changed or self._names)
            self._tell()
        if self.losses > 1:  # time for commits that are on their way, and for the notice
            await asyncio.sleep(self._lines.random.uniform(0, min(0.002 * 2 ** min(self.losses, 10), 1)))

    def leave(self) -> None:
        lines, left, self._left = self._lines, self._left, None
        while self._timers:
            self._timers.popitem()[1].cancel()
        if self._ticket:
            lines.bus.publish(INSISTING, _json.dumps((self._ticket, ())))
            self._ticket = None
        if left:
            for name in self._queued:
                if lines.last.get(name) is left:
                    del lines.last[name]
            left.set()

    def _overstay(self) -> None:
        self._hold *= 4
        self.leave()

    def _tell(self) -> None:
        lines = self._lines
        if self._ticket is None:
            lines.highest += 1
            self._ticket = lines.highest, lines.id
        lines.bus.publish(INSISTING, _json.dumps((self._ticket, sorted(_lines_of(self._names)))))
        self._timers["tell"] = lines.loop.call_later(POLL, self._tell)

    def _warn(self, what: str, names: Collection[str]) -> None:
        keys, now = ", ".join(f'"{name}"' for name in sorted({*map(_whole, names)})[:5]), self._lines.loop.time()
        if keys != self._lines.warned[0] or now > self._lines.warned[1] + _TOO_LONG:  # not once for each in the line
            self._lines.warned = keys, now
            logger.warning("%s %s %s", self._who, what, keys)


def _whole(name: str) -> str:
    """A span of a collection stands in the line of all of it."""
    return span_named(name).prefix if name.endswith("/") else name


def _lines_of(names: Collection[str]) -> set[str]:
    return {version_key(_whole(name)) if name.endswith("/") else name for name in names}
