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
import msgspec

from quiesce import Kernel, LedgerError
from quiesce.lowlevel import lease_length

from ._bucket import Bucket
from ._queues import BUCKETS, BUSY, DUE, Queues, due_key

_BEATS = "limits/workers/"
_LOOKS_A_LEASE = 4
_TIDY_EVERY = 16  # looks. Buckets that nobody waits for are in no hurry.
_PAGE = 200
_TIDIED_AT_ONCE = 16
Change = Callable[[Collection[str], Callable[[Queues], Awaitable[Any]]], Awaitable[Any]]


class _Sightings:
    """How many rounds in a row each thing has been seen in."""

    def __init__(self) -> None:
        self._before, self._now = Counter[Hashable](), Counter[Hashable]()

    def see(self, thing: Hashable) -> int:
        self._now[thing] = self._before[thing] + 1
        return self._now[thing]

    def next_round(self, *, forget: bool = False) -> None:
        self._before = Counter() if forget else self._now
        self._now = Counter()


class Sweeper:
    def __init__(self, kernel: Kernel, worker: str, out: Collection[str], change: Change) -> None:
        self._kernel = kernel
        self._worker = worker
        self._out = out
        self._change = change
        self.tick = lease_length(kernel) / _LOOKS_A_LEASE
        self._often = _Sightings()
        self._seldom = _Sightings()
        self._tidied_to = ""
        self._in_use: list[str] = []  # buckets that had permits out at the last tidying, and so need another look

    async def beat(self) -> None:
        key = _BEATS + self._worker
        beating = False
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
                await self._look_at_busy()
                await self._look_at_due()
                if number % _TIDY_EVERY == 0:
                    await self._tidy_some()
                    await self._drop_old_beats()
                    self._seldom.next_round()
            except LedgerError:
                in_time = False
            self._often.next_round(forget=not in_time)

    async def _look_at_busy(self) -> None:
        after = ""
        while page := await self._kernel.scan(BUSY, after=after, limit=_PAGE):
            beats = await self._kernel.scan(_BEATS)
            for after in page:
                await self._look(after.removeprefix(BUSY), beats, self._often)
            if len(page) < _PAGE:
                break

    async def _look_at_due(self) -> None:
        for key in await self._kernel.scan(DUE, before=due_key(self._kernel.clock()), limit=_PAGE):
            await self._look(key.removeprefix(DUE).partition("/")[2], {}, self._often)

    async def _tidy_some(self) -> None:
        """The next few buckets, and more for as long as most of them turn out to be empty, and so are removed."""
        beats = await self._kernel.scan(_BEATS)
        names = self._in_use
        self._in_use = []
        while True:
            page = await self._kernel.scan(BUCKETS, type=msgspec.Raw, after=self._tidied_to, limit=_TIDIED_AT_ONCE)
            self._tidied_to = max(page) if len(page) == _TIDIED_AT_ONCE else ""
            left = 0
            for name in dict.fromkeys([*names, *(key.removeprefix(BUCKETS) for key in page)]):
                bucket = await self._look(name, beats, self._seldom)
                left += bucket is not None and not bucket.is_empty
                if bucket and bucket.permits:
                    self._in_use.append(name)
            names = []
            if not self._tidied_to or left > _TIDIED_AT_ONCE / 2:
                return

    async def _look(self, name: str, beats: dict[str, str], sightings: _Sightings) -> Bucket | None:
        bucket: Bucket | None = await self._kernel.get(BUCKETS + name, type=Bucket)
        if bucket is None:
            return None
        others = {id: permit.worker for id, permit in bucket.permits.items() if id not in self._out}
        looks = {id: sightings.see((name, id, beats.get(_BEATS + worker))) for id, worker in others.items()}
        lost = [id for id, seen in looks.items() if seen > _LOOKS_A_LEASE + 1]
        late = [ticket for ticket in bucket.called if sightings.see((name, ticket)) > 2]
        await self._change([name], lambda queues: queues.tidy(name, lost, late))
        if lost:
            message = 'the limit "%s" takes back %d permits from a worker that died or stalled'
            logging.getLogger("quiesce").warning(message, bucket.limit.name, len(lost))
        bucket.pass_time(self._kernel.clock())
        return bucket

    async def _drop_old_beats(self) -> None:
        for key, beat in (await self._kernel.scan(_BEATS)).items():
            if self._seldom.see((key, beat)) > 1:
                await self._kernel.delete(key)
