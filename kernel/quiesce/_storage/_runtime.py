"""What every part of the kernel is given: the ports, the clock, ids and settings."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import Context
from random import Random
from typing import Protocol

from .._values import _json
from .._values._config import WorkerSettings
from .._values._errors import LedgerError
from .._values._records import ACCEPTED, CONVERTING, EVENTS, LIVE, WOKEN
from ._bus import Driver
from ._contention import Lines
from ._first_write import FirstWrite
from ._ledger import Batch, Record, Stored
from ._many import read_many
from ._waking import POLL

logger = logging.getLogger("quiesce")
MAX_BACKOFF = 60.0


class Dispatcher(Protocol):
    async def commit_and_take(self, batch: Batch) -> tuple[dict[str, int], bool]:
        """Commit a batch that wakes sessions. Also says whether this worker has taken them all."""


class Runtime:
    def __init__(self, driver: Driver, settings: WorkerSettings, clock: Callable[[], float], random: Random) -> None:
        self.ledger = driver.ledger
        self.bus = driver.bus
        self.outside = driver.outside
        self.app_database = driver.app_database
        self.snapshot = driver.snapshot
        self.encryption = driver.encryption
        self.first_write = FirstWrite(driver.ledger, has_key=driver.encryption is not None)
        self.applies_updates = driver.applies_updates
        self._quiet_for = driver.quiet_for
        self._last_of_each = driver.last_of_each
        self.dispatcher: Dispatcher | None = None  # while this kernel is a worker that takes sessions
        self.changes = 0  # `CHANGED` notices heard
        self.settings = settings
        self.conflicts = 0
        self.longest_stall = 0.0  # of the event loop
        self.clock = clock
        self.random = random
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.lines = Lines(self.bus, self.new_id(), random)
        self._threads = asyncio.Semaphore(settings.threads)

    @property
    def poll(self) -> float:
        """How long whoever has found no work may wait for a notice before it looks again."""
        return max(POLL, self._quiet_for())

    def hear_change(self, _: bytes) -> None:
        self.changes += 1

    def new_id(self) -> str:
        return f"{self.random.getrandbits(80):020x}"

    def backoff(self, failures: int) -> float:
        """How long to wait before the next try."""
        delay: float = min(self.settings.backoff * 2 ** min(failures - 1, 20), MAX_BACKOFF)
        return delay * self.random.uniform(0.75, 1.25)

    @asynccontextmanager
    async def thread_for(self, tool: str) -> AsyncIterator[None]:
        message = 'a call to "%s" has waited 5 s for one of the %d threads: see worker.threads'
        slow = self.loop.call_later(5, logger.warning, message, tool, self.settings.threads, context=Context())
        try:
            await self._threads.acquire()
        finally:
            slow.cancel()
        try:
            yield
        finally:
            self._threads.release()

    def show(self, session: str, update: bytes) -> None:
        """Pass an update to whoever follows a session. A plain `def` tool calls this from its thread."""
        if threading.get_ident() == self._thread:
            self.bus.publish(LIVE + session, update)
        else:
            self.loop.call_soon_threadsafe(self.bus.publish, LIVE + session, update)

    async def last_of_each(self, logs: Sequence[str]) -> list[Record | None]:
        if self._last_of_each:
            return await self._last_of_each(logs)
        return await read_many(self.ledger.last, logs)

    async def commit(self, batch: Batch) -> dict[str, int]:
        """Commit, then tell the workers about any work that it made."""
        if self.first_write.must_wait:
            await self.first_write.wait()
        if batch.wakes and self.dispatcher:
            positions, is_taken = await self.dispatcher.commit_and_take(batch)
        else:
            positions = await self.ledger.commit(batch)
            is_taken = not batch.wakes
        if batch.updates or not is_taken:
            self.bus.publish(WOKEN, b"")
        if EVENTS in positions:
            self.bus.publish(ACCEPTED, b"")
        return positions


def check_not_importing(mark: Stored) -> None:
    """`mark` is the key `IMPORTING`."""
    if mark.value and mark.value.startswith(CONVERTING):
        raise LedgerError(
            "this ledger's conversion has not finished. If it was interrupted, run `quiesce encryption convert FILE` "
            "again, with the same file."
        )
    if mark.value:
        raise LedgerError("an import into this ledger has not finished. If it failed, import again into a new one.")


def derive_id(*parts: object) -> str:
    return _json.digest(_json.dumps(parts))


class Reminder:
    """Says when to read again what the driver gives the notice `CHANGED` for."""

    def __init__(self) -> None:
        self._changes = -1
        self._at = 0.0

    def is_due(self, runtime: Runtime) -> bool:
        return runtime.changes != self._changes or runtime.loop.time() - self._at >= 2 * (runtime.poll - POLL)

    @contextmanager
    def reading(self, runtime: Runtime) -> Iterator[None]:
        changes = runtime.changes
        at = runtime.loop.time()
        yield
        self._changes = changes
        self._at = at
