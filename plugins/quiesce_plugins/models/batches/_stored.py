"""One model's batches in the ledger, and the changes that its gatherers make to them and to their items."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice

import msgspec

from quiesce import CallError, InvalidInput, Kernel, Transaction
from quiesce.contracts.model import OVERFLOW, SAFETY
from quiesce.contracts.usage import Rates
from quiesce.lowlevel import well_formed

from ._keys import CALLS
from ._records import Batch, Failure, Item, Outcome, batches_of, waiting_item

Settling = Callable[[Transaction, Item], None]

PAGE = 50  # items in one commit
_MOST_TRIES = 3
_FINAL = (OVERFLOW, SAFETY, "credentials", "rate_limited")


class Stored:
    def __init__(self, kernel: Kernel, model: str) -> None:
        self._kernel = kernel
        self._model = model
        self._collection = batches_of(model)

    async def items(self) -> list[Item]:
        items = await self._kernel.scan(CALLS, type=Item)
        return [item for item in items.values() if item.model == self._model]

    async def batches(self) -> list[Batch]:
        return [*(await self._kernel.scan(self._collection, type=Batch)).values()]

    async def waiting_in(self, batch: Batch) -> list[Item]:
        items = [await self._kernel.get(CALLS + call, type=Item) for call in batch.members.values()]
        return [item for item in items if item and item.id in batch.members and not item.is_settled]

    async def claim(self, name: str, items: list[Item], rates: Rates) -> Batch | None:
        """A new batch, of those of the items that no other has."""

        async def claim(keys: Transaction) -> Batch | None:
            others = await keys.scan(self._collection, type=Batch)
            taken = {id for other in others.values() if other.name != name for id in other.members}
            members = {item.id: item.call for item in items if item.id not in taken}
            if not members:
                return None
            now = self._kernel.clock()
            batch = Batch(name, members, since=now, looked_at=now, rates=rates)
            keys.put(self._key(name), batch)
            return batch

        return await self._kernel.transact(claim)

    async def change(
        self, name: str, where: Callable[[Batch], bool] = lambda batch: True, **fields: object
    ) -> Batch | None:
        """None if the batch has gone, or does not pass the test."""

        async def change(keys: Transaction) -> Batch | None:
            batch: Batch | None = await keys.get(self._key(name), type=Batch)
            if batch is None or not where(batch):
                return None
            batch = msgspec.structs.replace(batch, looked_at=self._kernel.clock(), **fields)
            keys.put(self._key(name), batch)
            return batch

        return await self._kernel.transact(change)

    async def remove(self, batch: Batch) -> None:
        """It frees the items that are not settled, unless the batch has reached another stage since it was read."""

        async def remove(keys: Transaction) -> None:
            stored = await keys.get(self._key(batch.name), type=Batch)
            if stored and stored.stage == batch.stage:
                keys.delete(self._key(batch.name))

        await self._kernel.transact(remove)

    async def settle(self, batch: Batch, settlings: Mapping[str, Settling]) -> None:
        """By the ids of its items. Those that no longer wait are passed over, so it is safe to repeat."""

        async def settle(page: list[str], keys: Transaction) -> None:
            for id in page:
                item = await waiting_item(keys, id, batch.members[id])
                if item:
                    settlings[id](keys, item)

        ids = iter(settlings)
        while page := [*islice(ids, PAGE)]:
            await self._kernel.transact(partial(settle, page))

    def _key(self, name: str) -> str:
        return f"{self._collection}/{name}"


def failure_of(error: CallError) -> Failure:
    return Failure(well_formed(str(error)), error.code, error.retry)


def answered(batch: Batch, body: str, keys: Transaction, item: Item) -> None:
    try:
        keys.put(item.key("reply"), body)  # as text, since the provider's JSON may be nested too deep
    except InvalidInput as error:
        item.settle(keys, Outcome(Failure(f"the reply cannot be stored: {error}", CallError.code, False)))
    else:
        item.rates = batch.rates
        item.settle(keys, Outcome())


def ended(outcome: Outcome, keys: Transaction, item: Item) -> None:
    item.settle(keys, outcome)


def failed(batch: Batch, failure: Failure, keys: Transaction, item: Item) -> None:
    """A failure is not paid for. So whatever a live request may be able to mend is left to one."""
    if failure.code in _FINAL and not failure.retry:
        item.settle(keys, Outcome(failure))
    elif not failure.retry:
        item.settle(keys, Outcome(goes_live=f"a batch refused it: {failure.message}"))
    elif batch.name not in item.failed_in:
        item.failed_in.append(batch.name)
        keys.put(CALLS + item.call, item)
        if len(item.failed_in) >= _MOST_TRIES:
            item.settle(keys, Outcome(goes_live=f"it has failed in {_MOST_TRIES} batches: {failure.message}"))
