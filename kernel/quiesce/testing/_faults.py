"""One worker's link to the store, which a test can break."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context, ContextVar
from random import Random
from typing import Any, Literal, Protocol, cast

import anyio

from .._edge._timers import unrecorded_sleep
from .._storage._waking import Signal
from .._values._errors import LedgerError
from .._values._records import CANCEL, SESSION
from ..drivers import Batch, Driver, Lease, Ledger, Wake
from ..drivers.memory import MemoryLedger

Fault = Literal["crash before", "crash after", "error before", "error after", "stall before", "stall after"]
_GARBLED = [[0.0], [0.0], [0.0], [], [0.7], [0.0, 0.3]]  # the delay of each copy of a notice
_spent: ContextVar[list[int] | None] = ContextVar("spent", default=None)  # by the attempt that a task belongs to
TREES = "tree-"  # the sessions of generated handlers, which may make any number of operations
_is_tree = ContextVar("is_tree", default=False)


class Observer(Protocol):
    def fault_for(self, batch: Batch) -> Fault | None: ...
    def note_commit(self, batch: Batch) -> None: ...
    def note_release(self, lease: Lease, wake: Wake | None) -> None: ...


class FaultyLink:
    """Give a kernel `driver`. After a crash nothing that it does reaches the store; in a stall, everything waits."""

    def __init__(self, real: Driver, on_crash: Callable[[], object] = lambda: None) -> None:
        self.driver = Driver(
            cast(Ledger, self), self, real.services, applies_updates=real.applies_updates, encryption=real.encryption
        )
        self.crashed = False
        self.stalled = False
        self.garble: Random | None = None  # decides which notices are lost, late or repeated
        self.dearest = 0  # the most operations that one attempt has made, its edge included
        self.observer: Observer | None = None
        self.lag = 0.0  # seconds that each commit takes to reach the store
        self._real = real
        self._on_crash = on_crash
        self._armed: tuple[Fault, Callable[[Batch], bool]] | None = None
        self._heals = 0
        self._frozen = False
        self._committing = 0
        self._changed = Signal()

    def arm(self, fault: Fault, when: Callable[[Batch], bool]) -> None:
        """Strike once, before or after the first commit that `when` accepts has landed."""
        self._armed = fault, when

    def crash(self) -> None:
        self.crashed = True
        self._changed.fire()
        self._on_crash()

    def heal(self) -> None:
        self._armed, self.stalled, self.garble = None, False, None
        self._heals += 1
        self._changed.fire()

    async def freeze(self) -> None:
        """Hold commits back until `thaw`, so that several reads see one state."""
        self._frozen = True
        while self._committing:
            await self._changed.next.wait()

    def thaw(self) -> None:
        self._frozen = False
        self._changed.fire()

    async def _pass(self, fault: str = "", *, writing: bool = False) -> None:
        if fault.startswith("crash"):
            self.crash()
        self.stalled |= fault.startswith("stall")
        while not self.crashed and (self.stalled or (writing and self._frozen)):
            await self._changed.next.wait()
        if self.crashed or fault.startswith("error"):
            raise LedgerError("the link to the store is broken")

    async def commit(self, batch: Batch) -> dict[str, int]:
        self._count()
        fault, heals = "", self._heals
        if self._armed and self._armed[1](batch):
            fault, self._armed = self._armed[0], None
        elif self.observer:
            fault = self.observer.fault_for(batch) or ""
        if self.lag:
            await unrecorded_sleep(self.lag)
        await self._pass(fault if fault.endswith("before") and heals == self._heals else "", writing=True)
        self._committing += 1
        try:
            with anyio.CancelScope(shield=True):
                positions = await self._land_though_cancelled(batch)
        finally:
            self._committing -= 1
            self._changed.fire()
        if any(key.startswith(CANCEL) for key in batch.expect_keys):  # in place of the next attempt's look
            _spent.set([0])
        await self._pass(fault if fault.endswith("after") and heals == self._heals else "")  # unless healed meanwhile
        return positions

    def _land_though_cancelled(self, batch: Batch) -> Awaitable[dict[str, int]]:
        """A task's own cancel passes a scope's shield, and a commit that is on its way would land unobserved."""
        if self.observer is None or isinstance(self._real.ledger, MemoryLedger):
            return self._land(batch)
        landing = asyncio.Task(self._land(batch), context=Context())
        landing.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(landing)

    async def _land(self, batch: Batch) -> dict[str, int]:
        positions = await self._real.ledger.commit(batch)
        if self.observer:
            self.observer.note_commit(batch)
        return positions

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        self._count()
        await self._pass()
        await self._real.ledger.release(lease, wake)
        if self.observer:
            self.observer.note_release(lease, wake)

    def _count(self) -> None:
        if (spent := _spent.get()) and not _is_tree.get():
            spent[0] += 1
            self.dearest = max(self.dearest, spent[0])

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._real.ledger, name)

        async def forward(*args: Any, **options: Any) -> Any:
            if name == "get" and args[0].startswith(CANCEL):  # each attempt begins with a look for a cancel
                _spent.set([0])
            if name == "last" and args[0].startswith(SESSION + TREES):  # a worker begins to run that session
                _is_tree.set(True)
            self._count()
            if self.crashed or self.stalled:
                await self._pass()
            return await method(*args, **options)

        setattr(self, name, forward)
        return forward

    def publish(self, topic: str, payload: bytes) -> None:
        if self.crashed or self.stalled:
            return
        for delay in self.garble.choice(_GARBLED) if self.garble else [0.0]:
            if delay:
                asyncio.get_running_loop().call_later(delay, self._real.bus.publish, topic, payload)
            else:
                self._real.bus.publish(topic, payload)

    def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AbstractAsyncContextManager[None]:
        return self._real.bus.subscribe(topic, receive)
