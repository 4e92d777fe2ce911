"""A plausible plugin that can charge twice."""

from uuid import uuid4

from payments import Payments

from quiesce import Event, Turn, on, tool


@tool(effect="idempotent")
async def charge(order: str, payments: Payments) -> None:
    """Charge for an order."""
    await payments.charge(order, idempotency_key=str(uuid4()))


@on("orders.placed", session="order-{data.order}")
async def bill(turn: Turn, event: Event) -> None:
    if not await turn.state.get(key := f"paid/{event.data['order']}"):
        await turn.call("charge", {"order": event.data["order"]})
        turn.state.put(key, True)
