"""How one process takes permits, holds turns back, and gives permits back."""

import asyncio
import contextvars
import logging
import math
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from quiesce import Kernel, Turn
from quiesce.contracts.keys import segment
from quiesce.contracts.limits import Spending

from ._bucket import Bucket, Claim
from ._changes import Changes, retrying
from ._limit import Limit
from ._queues import BUCKETS, Held, Queues, bucket_name, call_key
from ._sweeper import Sweeper

logger = logging.getLogger("quiesce")

# A held turn looks again by itself after as long as it has waited, within these bounds, in case its limit is gone.
_SOONEST_LOOK = 30.0
_LATEST_LOOK = 600.0
_SOONEST_WATCH = 0.1
_LATEST_WATCH = 0.5
_WARN_EVERY = 60.0
_inside: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("inside", default=frozenset())


class Permits:
    def __init__(self, kernel: Kernel, limits: list[Limit], tasks: TaskGroup) -> None:
        self.worker = uuid.uuid4().hex[:16]
        self.out: set[str] = set()  # the permits that it holds or is asking for
        self._kernel = kernel
        self._tasks = tasks
        self.changes = Changes(kernel, {limit.name: limit for limit in limits}, self._start, self._call_and_plan_looks)
        self._awake: dict[str, anyio.Event] = {}  # by ticket, for those whose turns are not parked
        self._awake_at = Counter[str]()  # how many of those each bucket holds. It is here while a task watches it.
        self._present: set[str] = set()  # the tickets of the calls that run or are held here
        self._looks: dict[str, float] = {}
        self._warned: dict[str, float] = {}

    @asynccontextmanager
    async def permit(
        self,
        turn: Turn,
        limits: list[Limit],
        ticket: str,
        *,
        args: Mapping[str, Any] = {},
        expected: Spending | None = None,
        counts: bool = True,
    ) -> AsyncIterator[Spending]:
        keys = {bucket_name(limit, key := limit.key_of(turn, args)): (limit, key) for limit in limits}
        # A call shares the permit of one that encloses it. If it needed its own, the two could wait for each other.
        wanted = {name: limit for name, (limit, _) in keys.items() if name not in _inside.get()}
        claim = Claim(segment(ticket), turn.session, turn.id, expected or Spending(), counts)
        claim.is_nested = bool(_inside.get())
        self._present.add(claim.ticket)
        id = uuid.uuid4().hex[:16]
        spent = Spending()
        may_hold = False

        async def take(queues: Queues) -> tuple[Held | None, Queues]:
            return await queues.take(id, self.worker, claim, wanted, self._present), queues

        try:
            while wanted:
                self.out.add(id)
                may_hold = True
                await asyncio.sleep(0)  # so that the permit of the call before this one goes back first
                held, queues = await self.changes.make(wanted, take)
                if not held:
                    break
                self.out.discard(id)
                may_hold = False
                if claim.ticket not in queues.called:  # a later step of the same transaction may have made room
                    await self._hold(turn, claim, held, *keys[held.bucket])
            token = _inside.set(_inside.get() | {name for name, limit in wanted.items() if limit.concurrency})
            try:
                yield spent
            finally:
                _inside.reset(token)
        finally:
            self._present.discard(claim.ticket)
            if may_hold:  # in a task, so that the call's result is not kept waiting, and a cancel cannot stop it
                self._start(self._give_back, turn, wanted, id, spent)

    async def _hold(self, turn: Turn, claim: Claim, held: Held, limit: Limit, key: str) -> None:
        """Returns if the claim is called before its turn is parked. Otherwise the turn runs again then."""
        name = limit.name + (f" ({key[:80]})" if key else "")
        if held.ahead is not None:
            quiet = anyio.current_time() < self._warned.get(limit.name, -math.inf) + _WARN_EVERY
            if not quiet:
                self._warned[limit.name] = anyio.current_time()
            message = 'session "%s" is held by the limit "%s", behind %d others'
            logger.log(logging.INFO if quiet else logging.WARNING, message, claim.session, name, held.ahead)
        timeout = min(max(self._kernel.clock() - held.since, _SOONEST_LOOK), _LATEST_LOOK)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._until_called, claim.ticket, held.bucket, tasks.cancel_scope, name="idle: a limit")
            if isinstance(turn, Turn):
                await turn.hold(call_key(claim.ticket), timeout=timeout, reason=("limit", name))
            else:  # the turn is in another process, and cannot be parked from here
                await anyio.sleep(timeout)
            tasks.cancel_scope.cancel()

    async def _until_called(self, ticket: str, bucket: str, holding: anyio.CancelScope) -> None:
        called = self._awake[ticket] = anyio.Event()
        if bucket not in self._awake_at:
            self._start(self._watch, bucket)
        self._awake_at[bucket] += 1
        try:
            await called.wait()
            holding.cancel()
        finally:
            self._awake.pop(ticket, None)
            self._awake_at[bucket] -= 1

    async def _watch(self, name: str) -> None:
        """Hear whom other workers call. One look serves all who are held at a bucket, however many they are."""
        pause = _SOONEST_WATCH
        await anyio.sleep(pause)
        while self._awake_at[name]:
            bucket = await retrying(lambda: self._kernel.get(BUCKETS + name, type=Bucket))
            pause = min(pause * 2, _LATEST_WATCH)
            for claim in bucket.called.values() if bucket else ():
                if claim.ticket in self._awake and not claim.waits_elsewhere:
                    self._awake[claim.ticket].set()
                    pause = _SOONEST_WATCH
            await anyio.sleep(pause)
        del self._awake_at[name]

    async def _give_back(self, turn: Turn, names: Collection[str], id: str, spent: Spending) -> None:
        while isinstance(turn, Turn) and turn.in_thread:
            await anyio.sleep(0.05)
        await self.changes.make(names, lambda queues: queues.give_back(names, id, spent))
        self.out.discard(id)

    def _call_and_plan_looks(self, queues: Queues) -> None:
        for ticket in queues.called:
            awake = self._awake.get(ticket)
            if awake:
                awake.set()
        for name, delay in queues.look_again.items():
            due = anyio.current_time() + delay
            if due < self._looks.get(name, math.inf) - 0.001:
                self._looks[name] = due
                self._start(self._look_again, name, due)

    async def _look_again(self, name: str, due: float) -> None:
        await anyio.sleep_until(due + 0.001)
        if self._looks.get(name) == due:
            del self._looks[name]
            await self.changes.make([name], lambda queues: queues.bucket(name))

    def _start(self, function: Callable[..., Any], *args: Any) -> None:
        contextvars.Context().run(self._tasks.start_soon, function, *args)  # it is no task of the turn's


@asynccontextmanager
async def open_permits(kernel: Kernel, limits: list[Limit]) -> AsyncIterator[Permits]:
    """It lasts until the plugin's turns have ended, which a task of `Plugin.spawn` would not."""
    async with anyio.create_task_group() as tasks:
        permits = Permits(kernel, limits, tasks)
        sweeper = Sweeper(kernel, permits.worker, permits.out, permits.changes.make)
        if kernel.role != "inspector":
            tasks.start_soon(sweeper.beat)
            tasks.start_soon(sweeper.sweep)
        yield permits
        with anyio.move_on_after(2 * sweeper.tick):  # or else the others take them back
            while permits.out:
                await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
