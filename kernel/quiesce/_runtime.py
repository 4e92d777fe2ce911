"""What every part of the kernel is given: the ports, the clock, ids and settings."""

import logging
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from random import Random

import anyio
from anyio.abc import TaskGroup

from . import _json
from ._bus import Driver
from ._config import WorkerSettings
from ._ledger import Batch
from ._records import ACCEPTED, EVENTS, WOKEN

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
        self.key_locks: defaultdict[int, anyio.Lock] = defaultdict(lambda: anyio.Lock(fast_acquire=True))

    def new_id(self) -> str:
        return f"{self.random.getrandbits(80):020x}"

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


class Signal:
    """Wakes its waiters each time something changes. Take `next` before looking, and no change is missed."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def fire(self, *_: object) -> None:
        if event := self._event:
            self._event = None
            event.set()

    @property
    def next(self) -> anyio.Event:
        if self._event is None:
            self._event = anyio.Event()
        return self._event


async def within(seconds: float, event: anyio.Event) -> bool:
    with anyio.move_on_after(seconds):
        await event.wait()
    return event.is_set()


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
