from pathlib import Path

from payments import FakePayments, Payments

from quiesce import Event, admin
from quiesce.testing import check_plugin

ITEMS = {"a": [{"id": "hat", "price": 20}, {"id": "coat", "price": 300}], "b": [{"id": "sock", "price": 5}]}
RETURNS = [Event("returns.requested", {"order": order, "items": items}) for order, items in ITEMS.items()]


async def books_balance(world):
    refunds = list(world[Payments].refunds.values())
    assert len(refunds) == len(set(refunds)), f"an item is refunded twice: {refunds}"
    if world.finished:
        closed = (await world.kernel.scan("closed")).values()
        assert await world.kernel.get("refunded", 0) == sum(closed), "the total is wrong"
        assert sum(closed) <= sum(amount for _, amount in refunds), "a refund is booked, and was not paid"
        assert list((await world.kernel.scan("surveys")).values()) == [1] * len(closed), "not one survey a return"
        is_down = any("Payments.release" in letter.error for letter in await admin.dead_letters(world.kernel))
        assert is_down or not world[Payments].held, "money is still held"


def test_refunds(project=Path(__file__).parent, examples=200):
    sometimes = {"a large refund": lambda world: ("coat", 300) in world[Payments].refunds.values()}
    options = {"fakes": {Payments: FakePayments}, "answers": {"parcels/*": [True]}, "sometimes": sometimes}
    print(check_plugin(project, RETURNS, books_balance, workers=2, examples=examples, **options))
