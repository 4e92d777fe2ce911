"""An event loop whose clock jumps to the next timer whenever every task is waiting."""

import asyncio
import math
import selectors
from collections.abc import Callable
from typing import Any

import anyio
import anyio.to_thread

from .._storage._waking import awaited_threads

_SPINNING = 20_000  # rounds of the loop, after which time passes though it never waits


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0
    busy_rounds = 0
    threads: tuple[anyio.CapacityLimiter, ...] = ()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout and any(each.borrowed_tokens for each in self.threads):  # time stands still while one works
            return super().select(0.01)
        self.busy_rounds = self.busy_rounds + 1 if timeout == 0 else 0
        if self.busy_rounds > _SPINNING:  # as a cancel scope does while a shielded task sleeps
            self.now += 0.001
        ready = []
        if timeout is None:
            ready = super().select(None)
        elif len(self.get_map()) > 1:  # the first is the loop's own pipe, which only ends a wait
            ready = super().select(0)
        if timeout and not ready:  # real clocks never stand exactly on a deadline
            self.now = math.nextafter(self.now + timeout + 1e-9, math.inf)
        return ready


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Sleeping costs nothing. It waits for plain `def` tools, but not for sockets or processes.

    Give a kernel, and the SQLite driver, `clock=loop.time`.
    """

    def __init__(self) -> None:
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)
        self._watching = self.create_task(self._watch_threads())

    async def _watch_threads(self) -> None:
        self._jumping.threads = anyio.to_thread.current_default_thread_limiter(), awaited_threads()

    def time(self) -> float:
        return self._jumping.now

    def leap(self, seconds: float) -> None:
        """Skip time, as a machine that sleeps does. What was due meanwhile runs once, late."""
        self._jumping.now += seconds

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        done = self.create_future()
        try:
            self.call_soon(done.set_result, func(*args))
        except Exception as error:
            done.set_exception(error)
        return done
