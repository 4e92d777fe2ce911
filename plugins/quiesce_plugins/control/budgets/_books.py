"""The accounts in the ledger, which all workers share.

`KEY/MEASURE` is what has been spent. `KEY/running` holds what is set aside for the calls in flight. They are changed
outside the turn, so sharing a budget causes no conflict.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import msgspec

from quiesce import Kernel, Transaction
from quiesce.contracts.batches import Batcher

from ._accounts import Account, Amounts

T = TypeVar("T")
_LAPSE = 120.0  # seconds after which what is set aside is given back, in case its worker has died
_LAPSE_IN_A_BATCH = 5.0  # and between two looks at whether a parked call is still in its batch


class _SetAside(msgspec.Struct, array_like=True):
    amounts: Amounts
    until: float
    may_park: bool = False  # in a batch. It then lapses only once its request has gone.
    turn: str = ""  # of a call that may park


class Page:
    """The accounts as one transaction sees them."""

    def __init__(self, keys: Transaction, now: float, batcher: Batcher | None) -> None:
        self._batcher = batcher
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

    async def is_in_a_batch(self, call: str) -> bool:
        return self._batcher is not None and await self._batcher.has_call(self._keys, call)

    async def awaits_a_batch(self, account: Account) -> bool:
        return any(each.may_park for each in (await self._running(account)).values())

    async def unfinished(self, account: Account, turn: str) -> list[str]:
        """The turn's calls that may have parked, and have not ended."""
        running = await self._keys.get(f"{account.key}/running", {}, type=dict[str, _SetAside])
        return [call for call, each in running.items() if each.turn == turn]

    async def set_aside(self, account: Account, call: str, amounts: Amounts, *, parks: str = "") -> None:
        """With no amounts, give back what was set aside for the call. `parks` is the turn that it may park."""
        running = await self._running(account)
        running.pop(call, None)
        if amounts:
            running[call] = _SetAside(amounts, self._now + _LAPSE, bool(parks), parks)
        self._store(account, running)

    async def leave(self, account: Account, call: str) -> None:
        """Give back what was set aside for a call that has been stopped, unless it waits in a batch."""
        running = await self._running(account)
        left = running.pop(call, None)
        if left and await self._renew_if_parked(call, left):
            running[call] = left
        self._store(account, running)

    async def _renew_if_parked(self, call: str, set_aside: _SetAside) -> bool:
        if not (set_aside.may_park and await self.is_in_a_batch(call)):
            return False
        set_aside.until = self._now + _LAPSE_IN_A_BATCH
        return True

    def _store(self, account: Account, running: dict[str, _SetAside]) -> None:
        if running:
            self._keys.put(f"{account.key}/running", running)
        else:
            self._keys.delete(f"{account.key}/running")

    async def close(self, account: Account) -> None:
        for key in (f"{account.key}/{name}" for name in (*account.limits, "running")):
            if await self._keys.get(key) is not None:
                self._keys.delete(key)

    async def _running(self, account: Account) -> dict[str, _SetAside]:
        running: dict[str, _SetAside] = await self._keys.get(f"{account.key}/running", {}, type=dict[str, _SetAside])
        lapsed = {call: each for call, each in running.items() if not 0 < each.until - self._now < 2 * _LAPSE}
        for call, each in lapsed.items():
            if not await self._renew_if_parked(call, each):
                del running[call]
        if any(each.may_park for each in lapsed.values()):  # so that the next step need not look them up again
            self._store(account, running)
        return running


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
    def __init__(self, kernel: Kernel, batcher: Batcher | None) -> None:
        self._kernel = kernel
        self._batcher = batcher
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
            page = Page(keys, self._kernel.clock(), self._batcher)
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
