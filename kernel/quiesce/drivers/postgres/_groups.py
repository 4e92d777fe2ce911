"""Requests that are ready at the same time travel in one statement."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Any, Generic, TypeVar

from ..._values._errors import LedgerError
from ._link import Refused

R = TypeVar("R")
_Waiting = tuple[R, "asyncio.Future[Any]"]
_CLOSED = "the ledger has been closed"
_GRACE = 2.0  # at a close, for what has been asked already


class Groups(Generic[R]):
    """`send` returns an outcome for each request: its result, or an exception for it alone.

    `fitting` says how many of the first requests may go together. A request is sent even if its caller is cancelled.
    """

    def __init__(
        self, send: Callable[[Sequence[R]], Awaitable[Sequence[Any]]], fitting: Callable[[Sequence[R]], int]
    ) -> None:
        self._send = send
        self._fitting = fitting
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Waiting[R]] = []
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    def ask(self, request: R) -> "asyncio.Future[Any]":
        if self._is_closed:
            raise LedgerError(_CLOSED)
        outcome = self._loop.create_future()
        self._waiting.append((request, outcome))
        if not self._task:
            # It is in no task group, since it must go on serving those who have shielded a commit from a cancel.
            self._task = asyncio.Task(self._run(), loop=self._loop, context=Context())
        return outcome

    async def aclose(self) -> None:
        self._is_closed = True
        task = self._task
        if task:
            await asyncio.wait([task], timeout=_GRACE)
            task.cancel()
            await asyncio.wait([task])

    async def _run(self) -> None:
        try:
            while self._waiting:
                count = self._fitting([request for request, _ in self._waiting])
                group = self._waiting[:count]
                await self._settle(group)
                del self._waiting[: len(group)]
        finally:
            self._task = None
            _fail(self._waiting, _CLOSED)
            self._waiting.clear()

    async def _settle(self, group: list[_Waiting[R]]) -> None:
        try:
            outcomes = await self._send([request for request, _ in group])
        except (Refused, UnicodeError) as error:
            if len(group) == 1:
                _fail(group, str(error))
                return
            for each in group:  # so that one bad request fails alone
                await self._settle([each])
        except LedgerError as error:
            _fail(group, str(error))
        else:
            for (_, future), outcome in zip(group, outcomes, strict=True):
                if future.done():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)


def _fail(group: list[_Waiting[R]], message: str) -> None:
    for _, future in group:
        if not future.done():
            future.set_exception(LedgerError(message))
