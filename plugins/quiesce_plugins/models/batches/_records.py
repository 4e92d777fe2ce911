"""What is stored: an `Item` for each call, and a `Batch` for each submission.

An item that is not settled, and that no batch names, is free to be gathered. A batch's record is written before its
provider hears of it, and is removed only once its results are stored, or it is known not to exist. So no request is
in two batches at once. Only the keys under a call's session hold anything that was said.
"""

from typing import Literal

import msgspec

from quiesce import Kernel, Transaction
from quiesce.contracts.batches import KEYS
from quiesce.contracts.keys import segment
from quiesce.contracts.usage import Rates

from ._keys import CALLS, calls_under, of_turn

NO_LONGER_BATCHED = 'its section no longer has "batch"'


class Failure(msgspec.Struct, frozen=True):
    message: str
    code: str
    retry: bool


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a turn waits for. With neither field, the reply is stored."""

    failure: Failure | None = None
    goes_live: str | None = None  # why


class Item(msgspec.Struct, omit_defaults=True):
    id: str  # new for each request, since a turn that is retried makes the same call again
    call: str
    model: str
    session: str
    scope: str | None
    turn: str
    since: float
    deadline: float
    expected: dict[str, float] = {}  # its usage
    rates: Rates = {}  # of the batch that has answered it
    failed_in: list[str] = []  # the names of batches
    is_settled: bool = False

    def key(self, part: Literal["request", "outcome", "reply"]) -> str:
        return f"{of_turn(self.session, self.scope, self.turn)}/{self.call}/{part}"

    def settle(self, keys: Transaction, outcome: Outcome) -> None:
        """It wakes the turn."""
        self.is_settled = True
        keys.put(CALLS + self.call, self)
        keys.put(self.key("outcome"), outcome)
        keys.delete(self.key("request"))

    def remove(self, keys: Transaction) -> None:
        for key in (CALLS + self.call, self.key("request"), self.key("outcome"), self.key("reply")):
            keys.delete(key)


class Batch(msgspec.Struct, omit_defaults=True):
    """Its `stage` is one of:

    - "claimed": a worker is preparing it. Any other may remove it, which stops that one from submitting it.
    - "in doubt": it may have reached the provider.
    - "accepted": it has an `id`.
    - "refused": the provider has none of it. It holds its items back until its next look.
    """

    name: str
    members: dict[str, str]  # each item's call, by the item's id
    since: float
    looked_at: float  # when a worker last showed that it attends to it
    stage: Literal["claimed", "in doubt", "accepted", "refused"] = "claimed"
    is_attended: bool = True  # its first worker is still submitting it, unless that has died
    prepared: str | None = None
    id: str | None = None
    failure: Failure | None = None  # of the submission
    missing_since: float | None = None
    is_cancelled: bool = False
    rates: Rates = {}


def batches_of(model: str) -> str:
    return f"{KEYS}sent/{segment(model)}"


async def waiting_item(keys: Transaction, id: str, call: str) -> Item | None:
    item: Item | None = await keys.get(CALLS + call, type=Item)
    return item if item and item.id == id and not item.is_settled else None


async def committed(call: str, keys: Transaction) -> dict[str, float]:
    item: Item | None = await keys.get(CALLS + call, type=Item)
    if item is None:
        return {}
    if item.is_settled:
        may_be_billed = await keys.get(item.key("outcome"), type=Outcome) == Outcome()
    else:
        batches = await keys.scan(batches_of(item.model), type=Batch)
        may_be_billed = any(item.id in batch.members and batch.stage != "refused" for batch in batches.values())
    return item.expected if may_be_billed else {}


async def forget(kernel: Kernel, call: str) -> None:
    async def remove(keys: Transaction) -> None:
        item = await keys.get(CALLS + call, type=Item)
        if item:
            item.remove(keys)

    await kernel.transact(remove)


async def forget_turn(kernel: Kernel, session: str, scope: str | None, turn: str) -> None:
    for call in sorted(await calls_under(kernel, of_turn(session, scope, turn))):
        await forget(kernel, call)
