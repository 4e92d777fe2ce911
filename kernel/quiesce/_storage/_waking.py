"""How the kernel's tasks are owned, and wait for each other."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import RunVar

POLL = 0.5  # how long a lost notice can delay anything
task_owner: ContextVar[object] = ContextVar("task_owner")  # the frame that a task runs in, or was started from
_threads: RunVar[anyio.CapacityLimiter] = RunVar("threads")


def awaited_threads() -> anyio.CapacityLimiter:
    """Counts the plain `def`s that a task still waits for. anyio's own count includes those that were abandoned."""
    if _threads.get(None) is None:
        _threads.set(anyio.CapacityLimiter(math.inf))
    return _threads.get()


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
        latch = self._latch
        if latch:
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
