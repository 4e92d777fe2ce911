"""Handles orders. It does not know which process has the tool `price`."""

import os

from quiesce import Event, Turn, on


@on("orders.*", session="{tokens.1}", reply="receipts.{tokens.1}")
async def take_order(turn: Turn, event: Event) -> dict:
    cents = await turn.call("price", {"item": event.data["item"]})
    turn.state.add("revenue", cents)
    return {"order": turn.number, "item": event.data["item"], "cents": cents, "pid": os.getpid()}
