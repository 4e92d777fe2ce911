"""One process's changes to the buckets. Those that wait for the same buckets share a transaction."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import anyio

from quiesce import Kernel, LedgerError, Transaction

from ._limit import Limit
from ._queues import Queues

T = TypeVar("T")
_TOGETHER = 32


class _Change(NamedTuple):
    step: Callable[[Queues], Awaitable[Any]]
    done: asyncio.Future[Any]


class Changes:
    def __init__(
        self,
        kernel: Kernel,
        limits: Mapping[str, Limit],
        start: Callable[..., None],
        on_saved: Callable[[Queues], None],
    ) -> None:
        """`start` runs a function in a task of no turn's, so that one caller's cancel does not reach the others."""
        self._kernel = kernel
        self._limits = limits
        self._start = start
        self._on_saved = on_saved
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waiting: dict[tuple[str, ...], list[_Change]] = {}  # by their buckets, while a task serves them

    async def make(self, names: Collection[str], step: Callable[[Queues], Awaitable[T]]) -> T:
        """Steps for the same buckets run in the order in which they come. A cancelled one may have run."""
        buckets = tuple(sorted(names))
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if buckets not in self._waiting:
            self._start(self._serve, buckets)
            self._waiting[buckets] = []
        self._waiting[buckets].append(_Change(step, done))
        return await done

    async def _serve(self, buckets: tuple[str, ...]) -> None:
        waiting = self._waiting[buckets]
        try:
            while waiting:
                async with AsyncExitStack() as stack:
                    for name in buckets:  # it only spares this process's transactions from losing to each other
                        await stack.enter_async_context(self._locks.setdefault(name, asyncio.Lock()))
                    changes = waiting[:_TOGETHER]
                    await self._commit([change for change in changes if not change.done.cancelled()])
                    del waiting[: len(changes)]
        finally:
            for change in self._waiting.pop(buckets):
                change.done.cancel()

    async def _commit(self, changes: list[_Change]) -> None:
        async def run(keys: Transaction) -> tuple[list[Any], Queues]:
            queues = Queues(self._kernel, keys, self._limits)
            results = [await change.step(queues) for change in changes]
            await queues.save()
            return results, queues

        try:
            results, queues = await retrying(lambda: self._kernel.transact(run))
        except Exception as error:
            if len(changes) > 1:  # it may be the fault of one
                for change in changes:
                    await self._commit([change])
            elif not changes[0].done.cancelled():
                changes[0].done.set_exception(error)
            return
        for change, result in zip(changes, results, strict=True):
            if not change.done.cancelled():
                change.done.set_result(result)
        self._on_saved(queues)


async def retrying(operation: Callable[[], Awaitable[T]]) -> T:
    """The ledger's failure is not the call's."""
    pause = 0.05
    while True:
        try:
            return await operation()
        except LedgerError as error:
            logging.getLogger("quiesce").warning("a limit cannot be looked up, and will be tried again: %s", error)
            pause = min(pause * 2, 2)
            await anyio.sleep(pause)
