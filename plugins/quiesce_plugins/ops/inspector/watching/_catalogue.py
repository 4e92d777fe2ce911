"""Every session, in the order of its last activity. The ledger has them only by name.

It is filled by a sweep, and follows the notices of turns that end. Those may be lost, so the sweep is repeated. It only
chooses sessions: what a page shows of one is read afresh.
"""

import asyncio
import logging
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from heapq import nlargest
from itertools import islice

import anyio

from quiesce import Kernel, LedgerError, TurnRecord, admin
from quiesce.admin import SessionStatus

from ._activity import Activity
from ._names import Names

logger = logging.getLogger("quiesce")
Place = tuple[float, str]  # a session's time, and its name
_AT_ONCE = 100
_FEW_TURNS = 64
_LOOKED_AT = 500  # of the newest, before a search goes by the names
_REST = 19  # times as long as the last sweep took
_SHORTEST_REST = 2.0
_PATIENCE = 0.3


@dataclass(slots=True)
class _Row:
    place: Place = (0.0, "")
    lists: tuple[str, ...] = ()
    scope: str | None = None
    version: int = 0
    counted: int = 0  # the position up to which its turns are in the activity
    unfinished: tuple[str, int] | None = None  # the turn whose spend so far is in it too, and as of which version


class Catalogue:
    def __init__(self, kernel: Kernel, activity: Activity) -> None:
        self.is_whole = False
        self._kernel = kernel
        self._activity = activity
        self._rows: dict[str, _Row] = {}
        self._lists = defaultdict[str, list[Place]](list)  # all sessions, and those of each state and each scope
        self._names = Names()  # and some that have gone, until the next sweep
        self._stirred: set[str] = set()
        self._work = anyio.Event()
        self._round = anyio.Event()
        self._next_sweep = 0.0

    def count(self, scopes: Collection[str] | None) -> int:
        if scopes is None:
            return len(self._rows)
        return sum(len(self._lists.get(f"scope {scope}", ())) for scope in scopes)

    def newest(self, limit: int, state: str, scope: str, part: str, before: Place | None) -> list[Place]:
        """A `state` may be a kind of wait, and `part` is of the name."""
        wanted = {"", *([f"state {state}"] if state else []), *([f"scope {scope}"] if scope else [])}
        places = min((self._lists.get(name, []) for name in wanted), key=len)
        part = part.casefold()

        def fits(place: Place) -> bool:
            return part in place[1].casefold() and wanted.issubset(self._rows[place[1]].lists)

        end = bisect_left(places, before) if before else len(places)
        start = max(end - _LOOKED_AT, 0) if part else 0
        found = list(islice(filter(fits, (places[at] for at in reversed(range(start, end)))), limit))
        if len(found) == limit or not start:
            return found
        named = {self._rows[name].place for name in self._names.holding(part) if name in self._rows}
        return nlargest(limit, (place for place in named if fits(place) and (not before or place < before)))

    def oldest(self, state: str, limit: int | None, scopes: Collection[str] | None) -> list[str]:
        names = (name for _, name in self._lists.get(f"state {state}", []) if self.is_within(name, scopes))
        return list(islice(names, limit))

    def is_within(self, session: str, scopes: Collection[str] | None) -> bool:
        row = self._rows.get(session)
        return row is not None and (scopes is None or row.scope in scopes)

    async def read(self, names: Collection[str]) -> list[SessionStatus]:
        """As they are now, less those that have gone."""
        return [status for status, _ in await self._glance(names)]

    async def _glance(self, names: Collection[str]) -> list[tuple[SessionStatus, TurnRecord | None]]:
        found = await admin.glance(self._kernel, list(names))
        for status, _ in found:
            self._file(status)
        return [(status, last) for status, last in found if status.state != "empty"]

    def note(self, status: SessionStatus) -> None:
        if status.name not in self._rows or status.version >= self._rows[status.name].version:
            self._file(status)
            if self._rows[status.name].unfinished != (status.turn, status.version):
                self._stirred.add(status.name)

    def _file(self, status: SessionStatus) -> None:
        if status.name not in self._rows and status.state != "empty":
            self._names.add(status.name)
        row = self._rows.setdefault(status.name, _Row())
        states = {status.state, *(wait.kind for wait in status.waits)}
        lists = (
            "",
            *(f"state {each}" for each in sorted(states)),
            *([f"scope {status.scope}"] if status.scope else []),
        )
        place = (status.time or 0.0, status.name)
        row.scope = status.scope
        row.version = status.version
        if row.unfinished and row.unfinished[0] != status.turn:
            self._activity.forget_unfinished(status.name)
            self._stirred.add(status.name)  # whose ending now has all that it spent
            row.unfinished = None
        if (row.place, row.lists) == (place, lists):
            return
        for name in row.lists:
            del self._lists[name][bisect_left(self._lists[name], row.place)]
            if not self._lists[name]:
                del self._lists[name]
        if status.state == "empty":
            del self._rows[status.name]
            return
        row.place = place
        row.lists = lists
        for name in lists:
            insort(self._lists[name], place)

    # Following the ledger

    def stir(self, session: str) -> None:
        self._stirred.add(session)
        self._work.set()

    async def keep_up(self) -> None:
        """Someone is looking; while nobody is, there is no sweep. In a small ledger it is up to date on return."""
        self._work.set()
        with anyio.move_on_after(_PATIENCE if self._stirred or not self.is_whole else 0):
            await self._round.wait()

    async def run(self) -> None:
        while True:
            try:
                self._activity.expect(await admin.triggers(self._kernel))
                await self._read_stirred()
                if anyio.current_time() >= self._next_sweep:
                    await self._sweep()
            except Exception as error:  # this process may be a worker too, so it must go on
                is_outage = isinstance(error, LedgerError)  # which the page reports
                level = logging.INFO if is_outage else logging.ERROR
                logger.log(level, "the console cannot read the sessions: %s", error, exc_info=not is_outage)
                self._next_sweep = min(self._next_sweep, anyio.current_time() + _SHORTEST_REST)
            self._round.set()
            self._round = anyio.Event()
            await anyio.sleep(0.1)  # so that a busy session is read once for many turns
            await self._work.wait()
            self._work = anyio.Event()

    async def _sweep(self) -> None:
        began = anyio.current_time()
        unseen = set(self._rows)
        batch = []
        async for name in admin.session_names(self._kernel):
            unseen.discard(name)
            batch.append(name)
            if len(batch) == _AT_ONCE:
                await self._follow(batch)
                await self._read_stirred()
                batch = []
        self._stirred |= {*batch, *unseen}
        await self._read_stirred()
        self._names = Names(self._rows)
        now = anyio.current_time()
        self.is_whole = True
        self._next_sweep = now + max(_REST * (now - began), _SHORTEST_REST)

    async def _read_stirred(self) -> None:
        names = list(self._stirred)
        self._stirred = set()
        for at in range(0, len(names), _AT_ONCE):
            await self._follow(names[at : at + _AT_ONCE])

    async def _follow(self, names: list[str]) -> None:
        counts = []
        for status, last in await self._glance(names):
            if not (last and self._count_last(status, last)):
                counts.append(self._count(status))
            if status.turn:
                counts.append(self._count_unfinished(status))
        for outcome in await asyncio.gather(*counts, return_exceptions=True):  # so that none runs on, to count twice
            if outcome:
                raise outcome

    def _count_last(self, status: SessionStatus, last: TurnRecord) -> bool:
        """Pass the last turn of a session at rest to the activity. False if it needs more of its history than that."""
        row = self._rows[status.name]
        if row.counted >= status.version:
            return True
        if row.counted or (status.turns > 1 and last.time >= self._activity.since):
            return False
        self._activity.add(status.name, [last])
        row.counted = status.version
        return True

    async def _count_unfinished(self, status: SessionStatus) -> None:
        row = self._rows.get(status.name)
        if row is None or row.unfinished == (status.turn, status.version):
            return
        for turn in await admin.unfinished_turns(self._kernel, status.name, limit=1):
            if turn.id == status.turn and row.version == status.version:  # or it has moved on meanwhile
                time = max([turn.event.time, *(wait.since or 0 for wait in status.waits)])
                self._activity.add_unfinished(status.name, status.scope, turn, time)
                row.unfinished = turn.id, status.version

    async def _count(self, status: SessionStatus) -> None:
        """Pass its new turns to the activity."""
        row = self._rows.get(status.name)
        since = self._activity.since
        name = status.name
        if row is None or row.counted >= status.version or not status.turns:
            return
        if not row.counted and status.turns > _FEW_TURNS:
            row.counted = await admin.seek_turn(self._kernel, name, lambda turn: turn.time < since)
        while turns := await self._kernel.history(name, after=row.counted, limit=_FEW_TURNS):
            self._activity.add(name, turns)
            row.counted = turns[-1].position
            if len(turns) < _FEW_TURNS:
                break
            await anyio.sleep(0)
        row.counted = max(row.counted, status.version)
