"""A plugin as it was written for format 2. It must go on working unchanged."""

import msgspec

from quiesce import Config, Event, Permanent, Turn, handler, on, tool
from quiesce.contracts.control import Timers
from quiesce.contracts.stores import Collection, Stores


class Order(msgspec.Struct):
    customer: str
    total: int


ORDERS = Collection("orders", Order, scoped=True)


def _perform(config: Config, effect: str) -> str:
    with (config.root / "effects").open("a") as file:
        print(effect, file=file)
    return f"done: {effect}"


@tool
def charge(what: str, config: Config) -> str:
    """Charge the customer's card."""
    return _perform(config, f"charge {what}")


@tool
def refund(config: Config) -> str:
    """Refund the last order."""
    return _perform(config, "refund")


@tool(effect="none")
async def catalogue() -> list[str]:
    """List what the shop sells."""
    return [f"lamp {number}" for number in range(500)]


@on("orders.placed", session="orders-{data.customer}", scope="{data.customer}")
async def place(turn: Turn, event: Event, stores: Stores) -> None:
    stores.open(turn, ORDERS).put(event.id, event.data_as(Order))
    turn.state.add("sales/total", event.data["total"])
    turn.state.append("sales/ids", event.id)
    turn.log("placed", event.data)
    turn.emit("orders.counted", event.id)


@on("bell.*")
async def hear(turn: Turn, event: Event) -> None:
    turn.state.add(f"heard/{event.subject}")


@handler
async def orders(turn: Turn, stores: Stores) -> dict[str, Order]:
    return await stores.open(turn, ORDERS).scan()


@handler
async def remind(turn: Turn, timers: Timers) -> None:
    await timers.set(turn, "reminder", "bell.timer", after=3600)


@handler
async def ship(turn: Turn) -> list[object]:
    started, receipt = turn.now(), await turn.call("charge", {"what": "postage"})
    return [started, receipt, await turn.wait("signature")]


@handler
async def wrap(turn: Turn, config: Config) -> str:
    receipt = await turn.call("charge", {"what": "paper"})
    if not (config.root / "ribbon").exists():
        raise Permanent("there is no ribbon")
    return receipt
