"""What every part of the kernel is given: the ports, the clock, ids and settings."""

import asyncio
import logging
import math
import threading
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from random import Random

import anyio
from anyio.abc import TaskGroup

from .._values import _json
from .._values._config import WorkerSettings
from .._values._records import ACCEPTED, EVENTS, LIVE, WOKEN
from ._bus import Driver
from ._ledger import Batch

logger = logging.getLogger("quiesce")

POLL = 0.5  # how long a lost notice can delay anything


class Runtime:
    def __init__(self, driver: Driver, settings: WorkerSettings, clock: Callable[[], float], random: Random) -> None:
        self.ledger = driver.ledger
        self.bus = driver.bus
        self.outside = driver.outside
        self.settings = settings
        self.conflicts = 0
        self.clock = clock
        self.random = random
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.key_locks: defaultdict[int, anyio.Lock] = defaultdict(lambda: anyio.Lock(fast_acquire=True))

    def new_id(self) -> str:
        return f"{self.random.getrandbits(80):020x}"

    def show(self, session: str, update: bytes) -> None:
        """Pass an update to whoever follows a session. A plain `def` tool calls this from its thread."""
        if threading.get_ident() == self._thread:
            self.bus.publish(LIVE + session, update)
        else:
            self.loop.call_soon_threadsafe(self.bus.publish, LIVE + session, update)

    async def commit(self, batch: Batch) -> dict[str, int]:
        """Commit, then tell the workers about any work that it made."""
        positions = await self.ledger.commit(batch)
        if batch.wakes:
            self.bus.publish(WOKEN, b"")
        if EVENTS in positions:
            self.bus.publish(ACCEPTED, b"")
        return positions


def bucket(name: str, buckets: int) -> int:
    return zlib.crc32(name.encode()) % buckets


def derive_id(*parts: object) -> str:
    return _json.digest(_json.dumps(parts))


class Latch:
    """An event that is set once. A turn uses dozens, and anyio's looks up its backend at every step."""

    __slots__ = ("_waiters", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[asyncio.Future[None]] = []

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, seconds: float = math.inf) -> bool:
        """Whether it was set in time."""
        if self.is_set or seconds <= 0:
            await asyncio.sleep(0)
            return self.is_set
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        timer = None if seconds == math.inf else loop.call_later(seconds, _wake, waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()
        return self.is_set


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Signal:
    """Wakes its waiters each time something changes. Take `next` before looking, and no change is missed."""

    _latch: Latch | None = None

    def fire(self, *_: object) -> None:
        if latch := self._latch:
            self._latch = None
            latch.set()

    @property
    def next(self) -> Latch:
        if self._latch is None:
            self._latch = Latch()
        return self._latch


@asynccontextmanager
async def background() -> AsyncIterator[TaskGroup]:
    """A task group that ends with its block, and leaves a lone exception unwrapped."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    raise error
