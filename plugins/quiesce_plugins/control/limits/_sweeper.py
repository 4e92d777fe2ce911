"""Takes back the permits of a dead worker.

A worker that holds permits keeps changing a key. One whose key is the same at several looks in a row is taken for dead.
No clocks are compared, and a look that fails or comes late starts the count again.
"""

import logging
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable
from contextlib import suppress
from itertools import count
from typing import Any

import anyio

from quiesce import Kernel, LedgerError

from ._bucket import Bucket
from ._queues import BUCKETS, BUSY, Queues

_BEATS = "limits/workers/"
_LOOKS_A_LEASE = 4
_TIDY_EVERY = 16  # looks. Buckets that nobody waits for are in no hurry.
_PAGE = 200
Change = Callable[[Collection[str], Callable[[Queues], Awaitable[Any]]], Awaitable[Any]]


class _Sightings:
    """How many rounds in a row each thing has been seen in."""

    def __init__(self) -> None:
        self._before, self._now = Counter[Hashable](), Counter[Hashable]()

    def see(self, thing: Hashable) -> int:
        self._now[thing] = self._before[thing] + 1
        return self._now[thing]

    def next_round(self, *, forget: bool = False) -> None:
        self._before, self._now = Counter() if forget else self._now, Counter()


class Sweeper:
    def __init__(self, kernel: Kernel, worker: str, out: Collection[str], change: Change) -> None:
        self._kernel, self._worker, self._out, self._change = kernel, worker, out, change
        self.tick = kernel.config.data.get("worker", {}).get("lease", 5.0) / _LOOKS_A_LEASE
        self._often, self._seldom = _Sightings(), _Sightings()

    async def beat(self) -> None:
        key, beating = _BEATS + self._worker, False
        while True:
            await anyio.sleep(self.tick)
            with suppress(LedgerError):
                if self._out:
                    beating = True
                    await self._kernel.put(key, uuid.uuid4().hex[:8])
                elif beating:
                    await self._kernel.delete(key)
                    beating = False

    async def sweep(self) -> None:
        for number in count(1):
            due = anyio.current_time() + self.tick
            await anyio.sleep_until(due)
            in_time = anyio.current_time() < due + self.tick
            try:
                await self._look_at_all(BUSY, self._often)
                if number % _TIDY_EVERY == 0:
                    await self._look_at_all(BUCKETS, self._seldom)
                    await self._drop_old_beats()
                    self._seldom.next_round()
            except LedgerError:
                in_time = False
            self._often.next_round(forget=not in_time)

    async def _look_at_all(self, collection: str, sightings: _Sightings) -> None:
        after = ""
        while page := await self._kernel.scan(collection, after=after, limit=_PAGE):
            beats = await self._kernel.scan(_BEATS)
            for after in page:
                await self._look(after.removeprefix(collection), beats, sightings)
            if len(page) < _PAGE:
                break

    async def _look(self, name: str, beats: dict[str, str], sightings: _Sightings) -> None:
        if (bucket := await self._kernel.get(BUCKETS + name, type=Bucket)) is None:
            return
        others = {id: permit.worker for id, permit in bucket.permits.items() if id not in self._out}
        looks = {id: sightings.see((name, id, beats.get(_BEATS + worker))) for id, worker in others.items()}
        lost = [id for id, seen in looks.items() if seen > _LOOKS_A_LEASE + 1]
        late = [ticket for ticket in bucket.called if sightings.see((name, ticket)) > 2]
        await self._change([name], lambda queues: queues.tidy(name, lost, late))
        if lost:
            message = 'the limit "%s" takes back %d permits from a worker that died or stalled'
            logging.getLogger("quiesce").warning(message, bucket.limit.name, len(lost))

    async def _drop_old_beats(self) -> None:
        for key, beat in (await self._kernel.scan(_BEATS)).items():
            if self._seldom.see((key, beat)) > 1:
                await self._kernel.delete(key)
