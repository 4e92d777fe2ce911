"""Refunds. The money is held until the parcel is back, each item is paid by a child, and a survey follows in a day."""

from contextlib import suppress

import msgspec
from payments import Payments

from quiesce import Denied, Event, Turn, handler, on, tool
from quiesce.contracts.control import Children, Timers

DAY = 86400


class Item(msgspec.Struct):
    id: str
    price: int


class Return(msgspec.Struct):
    order: str
    items: list[Item]


@tool(effect="idempotent")
async def hold(order: str, payments: Payments) -> None:
    """Hold an order's money."""
    await payments.hold(order)


@tool(effect="idempotent")
async def release(order: str, payments: Payments) -> None:
    """Let go of an order's money."""
    await payments.release(order)


@tool(effect="idempotent")
async def refund(item: str, amount: int, payments: Payments) -> None:
    """Refund one item. Over 100, a person must approve."""
    await payments.refund(item, amount, key=f"refund-{item}")


@on("returns.requested", session="order-{data.order}")
async def take_back(turn: Turn, event: Event, children: Children, timers: Timers) -> None:
    request = event.data_as(Return)
    order = {"order": request.order}
    if await turn.state.get(f"closed/{request.order}") is not None:
        return
    turn.undo("release", order)
    await turn.call("hold", order)
    with suppress(TimeoutError):
        await turn.wait(f"parcels/{request.order}", timeout=14 * DAY)
        paid = await children.map(turn, "refunds.pay", request.items, limit=2, type=int)
        turn.state.put(f"closed/{request.order}", sum(paid))
        turn.state.add("refunded", sum(paid))
        await timers.set(turn, f"survey {request.order}", "surveys.due", order, after=DAY)
    await turn.call("release", order)


@handler
async def pay(turn: Turn, event: Event) -> int:
    item = event.data_as(Item)
    try:
        await turn.call("refund", {"item": item.id, "amount": item.price})
    except Denied:
        return 0
    return item.price


@on("surveys.due", session="order-{data.order}")
async def survey(turn: Turn, event: Event) -> None:
    turn.state.add(f"surveys/{event.data['order']}")
