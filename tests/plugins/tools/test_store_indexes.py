"""Indexed and paged queries give what a scan gives, and read and conflict only on what they need."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from random import Random

import anyio
import msgspec
import pytest
from pydantic import BaseModel, HttpUrl

from quiesce import Committed, InvalidInput, Turn, handler, tool
from quiesce.contracts.stores import Collection, Filter, Stores
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce_plugins.tools.stores._query import Query
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.support import kernel_with

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Item(BaseModel):
    number: int | float | None = None
    text: str | None = None
    when: datetime | None = None
    price: Decimal = Decimal(0)
    colour: Colour = Colour.RED
    link: HttpUrl | None = None
    extra: dict = {}
    blob: bytes = b""
    address: IPv4Address | None = None


VALUES = {
    "number": [None, -1e300, -2, -0.0, 0, 1, 1.5, 2**53, 2**53 + 1, 2**53 + 2, 10**18],
    "text": [None, "", "a", "a/b", "a b", "ab", "é", "x" * 40, "x" * 41, "x" * 40 + "a", "2026-01-01", "7"],
    "when": [None, NOON, NOON.astimezone(timezone(timedelta(hours=9))), NOON + timedelta(microseconds=1)],
    "price": [Decimal("0.1"), Decimal("0.10000000000000000001"), Decimal(7), Decimal("-0.3")],
    "colour": [*Colour],
    "blob": [b"", b"0", b"A", b"h", b"z", b"~~", b"\x01"],
    "address": [None, *map(IPv4Address, ["9.0.0.1", "10.0.0.2", "10.0.0.10", "100.0.0.1"])],
}
KEYS = ["", "a", "a/b", "a-b", "a.b", "a b", "a%", "a~", "ab", "b/1", "b/2", "k" * 200, "z", "é", *map(str, range(25))]
PLAIN = Collection("items", Item)
INDEXED = replace(PLAIN, indexes=[*VALUES, "link", "extra.kind"])


class Rig:
    """Runs functions of a store as turns."""

    def __init__(self):
        self.runs, self._functions = 0, []

        @handler(name="act", retries=0)
        async def act(turn: Turn, stores: Stores):
            self.runs += 1
            collection, function = self._functions[turn.event.data]
            result = function(stores.open(turn, collection))
            return await result if hasattr(result, "__await__") else None

        self.handler = act

    async def try_run(self, kernel, collection, function, **options):
        self._functions.append((collection, function))
        return await kernel.run("act", len(self._functions) - 1, **options)

    async def run(self, kernel, collection, function, **options):
        ending = await self.try_run(kernel, collection, function, **options)
        assert isinstance(ending, Committed), ending
        return ending.result


@pytest.fixture
def rig():
    return Rig()


def random_item(random):
    return Item(**{field: random.choice(values) for field, values in VALUES.items()})


def random_query(random):
    where = []
    for field in random.choices([*VALUES], k=random.choice([0, 1, 1, 2])):
        op, values = random.choice(["==", "!=", "<", "<=", ">", ">=", "in"]), VALUES[field]
        value = random.sample(values, 2) if op == "in" else random.choice(values if op in "!==" else values[1:])
        as_text = field not in ("blob", "address") and random.random() < 0.5
        where.append(Filter(field, op, msgspec.to_builtins(value) if as_text else value))
    if where and random.random() < 0.3 and where[0].field != "colour":
        where.append(Filter(where[0].field, random.choice("<>"), random.choice(VALUES[where[0].field][1:])))
    order_by = random.choice([None, random.choice([*VALUES]), where[0].field if where else None])
    return where, {"order_by": order_by, "descending": random.random() < 0.5}


def change(store, random, count):
    for key in random.choices(KEYS, k=count):
        store.delete(key) if random.random() < 0.2 else store.put(key, random_item(random))


@pytest.mark.parametrize(
    ("driver", "collection", "queries"), [("memory", INDEXED, 60), ("memory", PLAIN, 30), ("nats", INDEXED, 8)]
)
async def test_any_query_and_its_pages_agree_with_a_scan(rig, request, driver, collection, queries):
    async def compare(store, seed):
        random = Random(seed)
        change(store, random, 5)
        for _ in range(queries):
            where, order = random_query(random)
            every = await store.query(**order)  # with no filter and no limit, it is a scan
            kept = {key for key in every if await matches(store, key, where)}
            expected = [key for key in every if key in kept]
            assert [*await store.query(*where, **order)] == expected, (where, order)
            limit, paged, last = random.choice([1, 3, 10]), [], None
            while len(paged) < 12 and (page := await store.query(*where, **order, limit=limit, after=last)):
                paged, last = [*paged, *page], page.popitem()
            assert paged == expected[: max(len(paged), 12)], (where, order, limit)

    async def matches(store, key, where):
        return bool(Query(PLAIN, where, None, False, None, None).select({key: await store.get(key)}))

    config = request.getfixturevalue("on_nats") if driver == "nats" else None
    async with kernel_with(rig.handler, config=config) as kernel:
        await rig.run(kernel, PLAIN, lambda store: change(store, Random(0), 60))  # before there is an index
        for seed in range(3):
            await rig.run(kernel, collection, lambda store, seed=seed: compare(store, seed))


@pytest.mark.parametrize(
    ("start", "letters"),
    [("", "ab\t\n !"), ("", "a/-.%&"), ("", "a~\x7fé"), ("k" * 138, "abc"), ("." * 69, "a.b"), ("k" * 158, "ab/")],
)
async def test_pages_give_every_row_in_order_whatever_its_key(rig, start, letters):
    random = Random(letters)
    names = sorted({start + "".join(random.choices(letters, k=random.randint(1, 4))) for _ in range(25)})

    def fill(store):
        for name in names:
            store.put(name, Item(number=random.randint(1, 2)))

    async def compare(store):
        for where in ([], [Filter("number", "==", 1)]):
            for order in ({}, {"descending": True}, {"order_by": "number"}, {"order_by": "number", "descending": True}):
                query = Query(PLAIN, where, order.get("order_by"), "descending" in order, None, None)
                paged, last = [], None
                while page := await store.query(*where, **order, limit=3, after=last):
                    paged, last = [*paged, *page], page.popitem()
                assert paged == [*query.select(await store.scan())], (where, order)

    collection = replace(PLAIN, indexes=["number"])
    async with kernel_with(rig.handler) as kernel:
        await rig.run(kernel, collection, fill)
        await rig.run(kernel, collection, compare)


@pytest.mark.parametrize("driver", ["memory", "nats"])
async def test_a_query_removes_no_entry_and_a_later_write_removes_a_stale_one(rig, request, driver):
    acting, put_back = anyio.Event(), anyio.Event()
    collection = replace(PLAIN, indexes=["text"])

    @tool
    async def effect() -> None:
        acting.set()
        await put_back.wait()

    @handler
    async def look(turn: Turn, stores: Stores):
        assert not await keys(stores.open(turn, collection), Filter("text", "==", "old"))
        assert not turn.staged
        await turn.call("effect")

    def find(store):
        return keys(store, Filter("text", "==", "old"))

    async def entries():
        return {key: value for key, value in (await kernel.scan()).items() if value == "a"}

    async def cross_two_writes():
        await rig.run(kernel, collection, lambda store: store.put("a", Item(text="old")))
        [entry] = await entries()
        await rig.run(kernel, collection, lambda store: store.put("a", Item(text="new")))
        await kernel.put(entry, "a")

    config = request.getfixturevalue("on_nats") if driver == "nats" else None
    async with kernel_with(rig.handler, look, effect, config=config) as kernel:
        await cross_two_writes()
        session, turn = await kernel.send("test.look")
        await acting.wait()
        await rig.run(kernel, collection, lambda store: store.put("a", Item(text="old")))
        put_back.set()
        async with kernel.follow(session, turn) as stream:
            assert isinstance(await stream.ending(), Committed)
        assert await rig.run(kernel, collection, find) == ["a"]
        await cross_two_writes()
        assert await rig.run(kernel, collection, find) == [] and len(await entries()) == 2
        await rig.run(kernel, collection, lambda store: store.put("b", Item()))
        assert len(await entries()) == 1


@pytest.mark.parametrize("driver", ["memory", "nats"])
async def test_a_row_that_is_written_outside_any_turn_is_found(rig, request, driver):
    collection = replace(PLAIN, indexes=["text"], scoped=True)

    def row(key):
        return f"scopes/ann/stores/items/{key}", {"version": 1, "key": key, "value": {"text": "t"}}

    async def put_b(keys):
        keys.put(*row("b"))

    async def found():
        return await rig.run(kernel, collection, lambda store: keys(store, Filter("text", "==", "t")), scope="ann")

    config = request.getfixturevalue("on_nats") if driver == "nats" else None
    async with kernel_with(rig.handler, config=config) as kernel:
        assert await found() == []
        await kernel.put(*row("a"))
        assert await found() == await found() == ["a"]
        await kernel.transact(put_b)
        assert await found() == await found() == ["a", "b"]


class Counting(MemoryLedger):
    rows_read = 0

    async def get(self, key):
        self.rows_read += key.startswith("state/stores/items/")
        return await super().get(key)

    async def scan_page(self, span):
        found = dict(await super().scan(span.prefix))
        keys = span.cut([*found])
        self.rows_read += len(keys) * span.prefix.startswith("state/stores/items/")
        return [(key, found[key]) for key in keys]

    async def scan(self, prefix):
        found = await super().scan(prefix)
        self.rows_read += len(found) * prefix.startswith("state/stores/items/")
        return found


def numbered(store, numbers=range(100)):
    for number in numbers:
        store.put(f"k{number:02}", Item(number=number, text=f"t{number % 20}"))


async def keys(store, *where, **options):
    return [*await store.query(*where, **options)]


@pytest.mark.parametrize(
    ("where", "options", "found"),
    [
        ([Filter("text", "==", "t3")], {}, [3, 23, 43, 63, 83]),
        ([Filter("text", "==", "t3")], {"limit": 2, "descending": True}, [83, 63]),
        ([Filter("number", ">", 10), Filter("number", "<=", 13)], {}, [11, 12, 13]),
        ([], {"order_by": "number", "descending": True, "limit": 3}, [99, 98, 97]),
        ([], {"order_by": "colour", "descending": True, "limit": 2}, [0, 1]),
        ([], {"limit": 1}, [0]),
    ],
)
async def test_a_query_reads_only_the_rows_that_it_returns(rig, where, options, found):
    async with kernel_with(rig.handler, driver=Driver(ledger := Counting(), MemoryBus())) as kernel:
        await rig.run(kernel, INDEXED, lambda store: numbered(store, range(100)))
        await rig.run(kernel, INDEXED, lambda store: keys(store, Filter("text", "==", "")))
        ledger.rows_read = 0
        result = await rig.run(kernel, INDEXED, lambda store: keys(store, *where, **options))
    assert (result, ledger.rows_read) == ([f"k{number:02}" for number in found], len(found))


@pytest.mark.parametrize(
    ("key", "number", "runs"), [("k50", 51, 1), ("new", 70, 1), ("new", 11, 2), ("k11", 70, 2), ("k50", 12, 2)]
)
async def test_a_query_conflicts_only_with_writes_that_change_its_answer(rig, key, number, runs):
    read, written, seen = anyio.Event(), anyio.Event(), []

    async def look(store):
        seen.append(await keys(store, Filter("number", ">", 10), Filter("number", "<", 13)))
        read.set()
        await written.wait()

    async with kernel_with(rig.handler) as kernel:
        await rig.run(kernel, INDEXED, numbered)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rig.run, kernel, INDEXED, look)
            await read.wait()
            await rig.run(kernel, INDEXED, lambda store: store.put(key, Item(number=number)))
            written.set()
    assert len(seen) == runs
    assert (key in seen[-1]) == (10 < number < 13)


async def test_a_row_leaves_no_entry_behind(rig):
    def twice(store):
        store.put("a", Item(text="first")), store.put("a", Item(text="second"))

    collection = replace(PLAIN, indexes=["text"], scoped=True)
    async with kernel_with(rig.handler) as kernel:
        await rig.run(kernel, collection, lambda store: store.put("a", Item(text="old")), scope="s" * 160)
        await rig.run(kernel, collection, twice, scope="s" * 160)
        assert [value for key, value in (await kernel.scan()).items() if "/items+" in key] == ["a"]
        await rig.run(kernel, collection, lambda store: store.delete("a"), scope="s" * 160)
        assert await kernel.scan() == {}


async def test_rows_of_code_that_lacks_the_index_are_found(rig):
    def find(store):
        return keys(store, Filter("extra.kind", "==", "new"), Filter("link", "==", "https://example.com/"))

    item, store = Item(extra={"kind": "new"}, link="https://example.com"), Driver(MemoryLedger(), MemoryBus())
    async with (
        kernel_with(rig.handler, driver=store, role="caller") as new,
        kernel_with(rig.handler, driver=store, role="caller") as old,
    ):
        for count in range(1, 4):
            await rig.run(old, PLAIN, lambda rows, count=count: rows.put(str(count), item))
            for _ in range(2):
                assert len(await rig.run(new, INDEXED, find)) == count


async def test_mistakes_are_named(rig):
    with pytest.raises(InvalidInput, match='Item has no field "txt"'):
        Collection("items", Item, indexes=["txt"])
    with pytest.raises(InvalidInput, match="needs a list of fields"):
        Collection("items", Item, indexes="text")
    async with kernel_with(rig.handler) as kernel:
        await rig.run(kernel, INDEXED, numbered)
        wrong = await rig.try_run(kernel, INDEXED, lambda store: keys(store, Filter("number", "<", "many")))
        assert '"number" is of type int' in wrong.error
        assert "last key and row" in (await rig.try_run(kernel, INDEXED, lambda store: keys(store, after="k1"))).error
