"""Memory that is kept for each customer, and a refund. The scope, which the trigger sets, says whose."""

import msgspec

from quiesce import Turn, tool
from quiesce.contracts.stores import Collection, Stores


class Fact(msgspec.Struct):
    text: str


FACTS = Collection("facts", Fact, scoped=True)


@tool(effect="none")
async def note(fact: str, turn: Turn, stores: Stores) -> str:
    """Remember something about this customer."""
    stores.open(turn, FACTS).put(fact, Fact(fact))
    return "Noted."


@tool(effect="none")
async def notes(turn: Turn, stores: Stores) -> str:
    """Recall what is known about this customer."""
    return "; ".join(await stores.open(turn, FACTS).scan()) or "Nothing yet."


@tool(meta={"external": True})
async def refund(order: str, turn: Turn) -> str:
    """Refund one of this customer's orders."""
    print(f"refunding order {order} of {turn.scope}", flush=True)  # stands in for the payment service
    return f"order {order} refunded"
