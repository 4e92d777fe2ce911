"""An answer whose cost grows with the deployment. While it is cheap it is always new, and otherwise it is recent."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from quiesce import LedgerError

T = TypeVar("T")
_CHEAP = 0.1  # seconds
_REST = 4  # times as long as the last reading took
_LONGEST_REST = 60.0


class Recent(Generic[T]):
    def __init__(self, read: Callable[[], Awaitable[T]]) -> None:
        self._read = read
        self._last: tuple[T] | Exception | None = None
        self._ended = 0.0
        self._is_expired = False
        self._took = 0.0  # the shorter of the last two readings, since one may have met an outage
        self._wanted = anyio.Event()
        self._next_read = anyio.Event()

    async def get(self, *, newest: bool = False) -> T:
        """The `newest` is of a reading that began after this call, however long that takes."""
        has_costly_answer = self._took > _CHEAP and isinstance(self._last, tuple)
        if newest or not has_costly_answer:
            self._wanted.set()
            await self._next_read.wait()
        elif self._is_expired or anyio.current_time() > self._ended + min(_REST * self._took, _LONGEST_REST):
            self._wanted.set()
        if not isinstance(self._last, tuple):
            raise LedgerError(str(self._last))
        return self._last[0]

    def expire(self) -> None:
        """The console itself has changed the answer. It is read again when it is next asked for."""
        self._is_expired = True

    async def run(self) -> None:
        before = 0.0
        while True:
            await self._wanted.wait()
            self._is_expired = False
            done = self._next_read
            began = anyio.current_time()
            self._wanted = anyio.Event()
            self._next_read = anyio.Event()
            self._ended = float("inf")  # so that those who are given the last answer meanwhile ask for no other
            try:
                self._last = (await self._read(),)
            except Exception as error:
                self._last = error
            self._ended = anyio.current_time()
            self._took = min(self._ended - began, before)
            before = self._ended - began
            done.set()
