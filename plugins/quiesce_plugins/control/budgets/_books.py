"""The accounts in the ledger, which all workers share.

`KEY/MEASURE` is what has been spent. `KEY/running` holds what is set aside for the calls in flight. They are changed
outside the turn, so sharing a budget causes no conflict.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import msgspec

from quiesce import Kernel, Transaction

from ._accounts import Account, Amounts

T = TypeVar("T")
_LAPSE = 120.0  # seconds after which what is set aside is given back, in case its worker has died


class _SetAside(msgspec.Struct, array_like=True):
    amounts: Amounts
    until: float


class Page:
    """The accounts as one transaction sees them."""

    def __init__(self, keys: Transaction, now: float) -> None:
        self._keys = keys
        self._now = now

    async def spent(self, account: Account, measure: str) -> float:
        amount: float = await self._keys.get(f"{account.key}/{measure}", 0)
        return amount

    async def add(self, account: Account, amounts: Amounts) -> None:
        for measure, amount in amounts.items():
            self._keys.put(f"{account.key}/{measure}", await self.spent(account, measure) + amount)

    async def in_flight(self, account: Account, measure: str, *, but: str) -> float:
        running = await self._running(account)
        return sum(each.amounts.get(measure, 0) for call, each in running.items() if call != but)

    async def set_aside(self, account: Account, call: str, amounts: Amounts) -> None:
        """With no amounts, give back what was set aside for the call."""
        running = await self._running(account)
        running.pop(call, None)
        if amounts:
            running[call] = _SetAside(amounts, self._now + _LAPSE)
        if running:
            self._keys.put(f"{account.key}/running", running)
        else:
            self._keys.delete(f"{account.key}/running")

    async def close(self, account: Account) -> None:
        for key in (f"{account.key}/{name}" for name in (*account.limits, "running")):
            if await self._keys.get(key) is not None:
                self._keys.delete(key)

    async def _running(self, account: Account) -> dict[str, _SetAside]:
        running = await self._keys.get(f"{account.key}/running", {}, type=dict[str, _SetAside])
        return {call: each for call, each in running.items() if 0 < each.until - self._now < 2 * _LAPSE}


class _Change:
    def __init__(self, step: Callable[[Page], Awaitable[Any]]) -> None:
        self.step = step
        self.is_done = False
        self.result: Any = None
        self.error: Exception | None = None


class _Queue:
    def __init__(self) -> None:
        self.changes: list[_Change] = []
        self.lock = anyio.Lock()


class Books:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._queues: dict[str, _Queue] = {}

    async def change(self, shared: Account, step: Callable[[Page], Awaitable[T]]) -> T:
        """Run a step in a transaction, which a cancel does not interrupt. It may run more than once.

        All the steps that wait for one `shared` account go in one transaction, so its turns do not queue for commits.
        """
        queue = self._queues.setdefault(shared.key, _Queue())
        change = _Change(step)
        queue.changes.append(change)
        try:
            with anyio.CancelScope(shield=True):
                async with queue.lock:
                    if not change.is_done:
                        await self._commit([each for each in queue.changes if not each.is_done])
        finally:
            queue.changes.remove(change)
            if not queue.changes:
                del self._queues[shared.key]
        if change.error:
            raise change.error
        result: T = change.result
        return result

    async def _commit(self, changes: list[_Change]) -> None:
        async def run_all(keys: Transaction) -> None:
            page = Page(keys, self._kernel.clock())
            for change in changes:
                change.result = await change.step(page)

        error = None
        try:
            await self._kernel.transact(run_all)
        except Exception as raised:
            error = raised
        for change in changes:
            change.is_done = True
            change.error = error
