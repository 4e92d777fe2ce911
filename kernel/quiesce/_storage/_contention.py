"""Who goes first on a key that many want. It bounds lost work and no more: correctness rests on the swap alone.

Writers in one process stand in line, and a turn that has lost keeps its place while it runs again. If it still loses,
its rivals are in other processes, so it tells them over the bus, and they give way.
"""

import asyncio
import logging
from collections.abc import Collection
from random import Random
from typing import NamedTuple

from .._values import _json
from .._values._errors import InvalidInput
from .._values._records import INSISTING, version_key, version_keys_above
from ._bus import Bus
from ._paging import span_named
from ._waking import POLL, Latch, Signal

logger = logging.getLogger("quiesce")
Ticket = tuple[int, str]  # a number above any that its kernel had heard, and that kernel. The lowest goes first.
_FIRST_HOLD = 1.0  # it grows each time that it proves too short
_SLOW_HOLD = 16.0
_LOSSES_BEFORE_TELLING = 3
_TOO_LONG = 5.0
_HEEDED_FOR = 10 * POLL  # a notice is repeated for as long as it stands


class _Notice(NamedTuple):
    """A writer in another process has asked the rest to give way on some names."""

    names: set[str]
    until: float


class Lines:
    """One kernel's lines, and the notices that it has heard."""

    def __init__(self, bus: Bus, id: str, random: Random) -> None:
        self.bus = bus
        self.id = id
        self.random = random
        self.loop = asyncio.get_running_loop()
        self.last: dict[str, Latch] = {}  # by name; set once the last in its line has left
        self.notices: dict[Ticket, _Notice] = {}
        self.highest = 0  # of the tickets' numbers
        self.warned_of = ""
        self.warned_at = 0.0
        self.heard = Signal()

    def hear(self, payload: bytes) -> None:
        """A notice with no names withdraws its ticket."""
        try:
            ticket, names = _json.decode(payload, tuple[Ticket, set[str]])
        except InvalidInput:
            return
        number, sender = ticket
        now = self.loop.time()
        self.highest = max(self.highest, number)
        self.notices = {each: notice for each, notice in self.notices.items() if notice.until > now and each != ticket}
        if names and sender != self.id:
            self.notices[ticket] = _Notice(names, now + _HEEDED_FOR)
        self.heard.fire()

    async def give_way(self, *names: str) -> None:
        """Wait for whoever has lost on some names, without standing in their lines."""
        if not self.last and not self.notices:
            return
        touched = {*names, *_collections_above(names)}
        ahead = [self.last[name] for name in sorted(touched) if name in self.last]
        for earlier in ahead:
            await earlier.wait()
        while self.notices and self.outranked(touched, None):
            await self.heard.next.wait(POLL)

    def outranked(self, names: set[str], mine: Ticket | None) -> bool:
        """Whether a writer in another process has asked for one of the names, with a ticket before `mine`."""
        now = self.loop.time()
        for ticket, notice in self.notices.items():
            if notice.until > now and notice.names & names and (mine is None or ticket < mine):
                return True
        return False


class PlaceInLine:
    """One writer's place in the lines of some keys. A name that ends with a slash is a collection."""

    def __init__(self, lines: Lines, who: str) -> None:
        self.losses = 0
        self._lines = lines
        self._who = who
        self._names: set[str] = set()
        self._lost_on: set[str] = set()
        self._queued: set[str] = set()
        self._hold = _FIRST_HOLD
        self._left: Latch | None = None  # while it is in line
        self._ticket: Ticket | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    async def take(self, names: Collection[str]) -> bool:
        """Wait to be first, and say if any was ahead. Once first it queues no more, or two could deadlock."""
        lines = self._lines
        self._names.update(map(_whole, names))
        touched = {*_lines_of(self._names), *_collections_above(self._names)}
        ahead: list[Latch] = []
        slow = lines.loop.call_later(_TOO_LONG, self._warn, f"has waited {_TOO_LONG:g} s for other writers of", names)
        try:
            if self._left is None:
                ahead = [lines.last[name] for name in touched if name in lines.last]
                self._left = Latch()
                self._queued = _lines_of(self._names)
                lines.last.update(dict.fromkeys(self._queued, self._left))
                for earlier in ahead:
                    await earlier.wait()
            if lines.notices:
                await self._give_way_to_other_processes(touched)
        except BaseException:
            self.leave()
            raise
        finally:
            slow.cancel()
        if "hold" not in self._timers:
            self._timers["hold"] = lines.loop.call_later(self._hold, self._overstay)
        return bool(ahead)

    async def _give_way_to_other_processes(self, names: set[str]) -> None:
        lines = self._lines
        began = lines.loop.time()
        while lines.outranked(names, self._ticket):
            if lines.loop.time() - began > _FIRST_HOLD and not self._ticket:  # or it could give way for ever
                self._tell()
            await lines.heard.next.wait(POLL)

    async def lose(self, changed: Collection[str], needed: Collection[str] = ()) -> None:
        """Count a loss over the `changed` names, and return once it is worth trying again."""
        self.losses += 1
        self._lost_on.update(map(_whole, (*changed, *needed)))
        if not _lines_of([*changed, *needed]) <= self._queued:
            self.leave()
        await self.take([*changed, *needed])
        if self.losses >= _LOSSES_BEFORE_TELLING and not self._ticket and self._names:
            self._warn(f"has lost {self.losses} times, so other writers now give way to it, on", changed or self._names)
            self._tell()
        if self.losses > 1:  # time for commits that are on their way, and for the notice
            longest = min(0.002 * 2 ** min(self.losses, 10), 1)
            await asyncio.sleep(self._lines.random.uniform(0, longest))

    def expect_slow_run(self) -> None:
        """Each try costs this writer so much that it asks at once for all that repeated losses would give it."""
        self.step_out()  # of the line of the key that it was held on, which its next run needs others to write
        self._hold = max(self._hold, _SLOW_HOLD)
        self.losses = max(self.losses, _LOSSES_BEFORE_TELLING)

    def step_out(self) -> None:
        """Leave. Its next commit stands in line for its own names, and for those that it has lost on."""
        self.leave()
        self._names = {*self._lost_on}

    def leave(self) -> None:
        """Let the next in each line go, and withdraw any notice."""
        lines = self._lines
        left = self._left
        self._left = None
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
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
        lines = self._lines
        first_few = sorted({_whole(name) for name in names})[:5]
        keys = ", ".join(f'"{name}"' for name in first_few)
        now = lines.loop.time()
        if keys == lines.warned_of and now <= lines.warned_at + _TOO_LONG:  # not once for each in the line
            return
        lines.warned_of = keys
        lines.warned_at = now
        logger.warning("%s %s %s", self._who, what, keys)


def _whole(name: str) -> str:
    """A span of a collection stands in the line of all of it."""
    return span_named(name).prefix if name.endswith("/") else name


def _collections_above(names: Collection[str]) -> list[str]:
    return [above for name in names for above in version_keys_above(name)]


def _lines_of(names: Collection[str]) -> set[str]:
    return {version_key(_whole(name)) if name.endswith("/") else name for name in names}
