"""A plugin whose turns the release 5b1f8b0 left unfinished, in `state.db`. It must go on working unchanged."""

import asyncio

import msgspec

from quiesce import Config, Permanent, Turn, handler, tool
from quiesce.contracts.control import Children
from quiesce.contracts.stores import Collection, Filter, Stores


class Order(msgspec.Struct):
    total: int


ORDERS = Collection("orders", Order, indexes=["total"])


@tool
async def act(what: str, config: Config) -> int:
    """Do something, and return how much has been done."""
    with (config.root / "effects").open("a+") as file:
        print(what, file=file)
        file.seek(0)
        return len(file.readlines())


@tool
async def refund(config: Config) -> int:
    """Refund the last order."""
    return await act("refund", config)


@tool(effect="none")
async def look_up(seconds: float) -> float:
    """Take some time."""
    await asyncio.sleep(seconds)
    return seconds


@tool(effect="idempotent")
async def mail(to: str, config: Config) -> int:
    """Send a letter."""
    return await act(f"mail {to}", config)


@handler
async def parallel(turn: Turn) -> dict[str, int]:
    labels = {}

    async def label(order: str, seconds: float) -> None:
        await turn.state.get("prefix")
        await turn.call("look_up", {"seconds": seconds})
        labels[order] = await turn.call("act", {"what": "label"})

    await asyncio.gather(label("A", 0.2), label("B", 0))
    await turn.wait("go")
    return labels


@handler
async def race(turn: Turn) -> float:
    winner = await next(iter(asyncio.as_completed([turn.call("look_up", {"seconds": each}) for each in (0.2, 0)])))
    await turn.wait("go")
    return winner


@handler
async def undone(turn: Turn) -> None:
    await turn.call("act", {"what": "book"})
    turn.undo("act", {"what": "unbook"})
    await turn.wait("go")
    raise Permanent("no stock")


@handler
async def limited(turn: Turn) -> None:
    for name in ("ann", "bob"):
        await turn.call("mail", {"to": name})


@handler
async def stock(turn: Turn, stores: Stores) -> None:
    for total in (10, 20, 30):
        stores.open(turn, ORDERS).put(f"A{total}", Order(total))


@handler
async def indexed(turn: Turn, stores: Stores) -> list[str]:
    orders = stores.open(turn, ORDERS)
    large = await orders.query(Filter("total", ">=", 20))
    await turn.call("act", {"what": f"count {len(large)}"})
    orders.put("A40", Order(40))
    await turn.sleep(3600)
    return [*await orders.query(Filter("total", ">=", 30))]


@handler
async def parent(turn: Turn, children: Children) -> list[int]:
    return await children.map(turn, "shop.child", [1, 2, 3], limit=2)


@handler
async def child(turn: Turn) -> int:
    await turn.wait("go")
    return 2 * turn.event.data
