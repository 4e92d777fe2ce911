"""The handlers and tools that the cases run. Commands load it too, so it imports little."""

import asyncio
import zlib

import msgspec

from quiesce import Event, Turn, handler, on, provide, tool
from quiesce.contracts.control import Children
from quiesce.contracts.search import Embedder
from quiesce.contracts.stores import Collection, Filter, Stores


class Order(msgspec.Struct):
    cents: int
    city: str


ORDERS = Collection("orders", Order, indexes=["cents", "city"])


@handler(name="echo")
async def echo(turn: Turn, event: Event) -> object:
    return event.data


@on("counts.>", session="count-{id}")
async def count(turn: Turn) -> None:
    turn.state.add("counted", 1)


@tool(effect="none")
async def double(number: int) -> int:
    """Double a number."""
    return 2 * number


@tool(effect="none")
async def put_orders(turn: Turn, stores: Stores, count: int) -> int:
    """Store some orders, and return how many there are."""
    orders = stores.open(turn, ORDERS)
    for number in range(count):
        orders.put(f"{number:06}", Order(number, f"city-{number % 7}"))
    return len(await orders.scan())


@tool(effect="none")
async def largest_order(turn: Turn, stores: Stores, below: int) -> int:
    """The cents of the largest order below some amount."""
    found = await stores.open(turn, ORDERS).query(
        Filter("cents", "<", below), order_by="cents", descending=True, limit=1
    )
    return next(iter(found.values())).cents


@tool(effect="none")
async def map_children(turn: Turn, children: Children, count: int, limit: int | None = None) -> int:
    """Add up what some children return."""
    return sum(await children.map(turn, "echo", range(count), limit=limit))


@tool(effect="none")
async def double_each(turn: Turn, count: int) -> int:
    """Double some numbers, all at once."""
    return sum(await asyncio.gather(*(turn.call("double", {"number": number}) for number in range(count))))


class Words:
    """Texts are as near as the words that they share. No model runs, so the time is that of the index."""

    name = "words"

    def embed(self, texts):
        vectors = []
        for text in texts:
            slots = {zlib.crc32(word.encode()) % 384 for word in text.split()} or {0}
            vector = [0.0] * 384
            for slot in slots:
                vector[slot] = len(slots) ** -0.5
            vectors.append(vector)
        return vectors


@provide
def words() -> Embedder:
    return Words()
