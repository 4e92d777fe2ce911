import enum
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import anyio
import msgspec
import pytest

from quiesce import Committed, Event, Failed, InvalidInput, Permanent, Turn, handler, provide, tool
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.stores import Collection, Filter, Stores
from tests.support import kernel_with, scripted


class Level(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Author(msgspec.Struct):
    name: str


class Issue(msgspec.Struct, rename="camel"):
    title: str
    votes: int = 0
    labels: list[str] = []
    author: Author | None = None
    level: Level = Level.LOW
    due_at: datetime | None = None
    cost: Decimal = Decimal(0)


ISSUES = Collection("issues", Issue, description="Open issues.")
PRIVATE = Collection("private", Issue, scoped=True)
NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)
EAST = timezone(timedelta(hours=5))
ROWS = {
    "a": Issue("crash on start", 5, ["bug"], Author("ann"), Level.HIGH, NOON, Decimal("0.1")),
    "b": Issue("dark mode", 9, ["idea", "ui"], Author("bo"), due_at=datetime(2025, 1, 1, 14, tzinfo=EAST)),
    "c": Issue("crash on exit", 5, ["bug", "ui"]),
}


class Bench:
    """A kernel that runs any function of a store as a turn."""

    def __init__(self, *members, **config):
        self._work, self._results = [], {}

        @handler(name="work", retries=0)
        async def work(turn: Turn, event: Event, stores: Stores):
            collection, function = self._work[event.data]
            result = function(stores.open(turn, collection))
            self._results[event.data] = await result if hasattr(result, "__await__") else result

        @handler(name="use", retries=0)
        async def use(turn: Turn, event: Event):
            return await turn.call(*event.data)

        self.kernel = kernel_with(work, use, *members, config=config)

    async def __aenter__(self):
        await self.kernel.__aenter__()
        return self

    async def __aexit__(self, *error):
        await self.kernel.__aexit__(None, None, None)

    async def run(self, function, collection=ISSUES, scope=None):
        self._work.append((collection, function))
        number = len(self._work) - 1
        await self._run("work", number, scope)
        return self._results[number]

    async def call(self, name, /, scope=None, **args):
        return await self._run("use", [name, args], scope)

    async def fill(self, rows=ROWS, collection=ISSUES, scope=None):
        await self.run(lambda store: [store.put(*row) for row in rows.items()], collection, scope)

    async def scan(self, collection=ISSUES, scope=None):
        return await self.run(lambda store: store.scan(), collection, scope)

    async def _run(self, name, data, scope):
        ending = await self.kernel.run(name, data, scope=scope)
        if isinstance(ending, Failed):
            raise Permanent(ending.error)
        return ending.result


@pytest.fixture
async def bench():
    async with Bench() as running:
        yield running


async def test_rows_outlive_a_restart(tmp_path):
    url = f"sqlite:///{tmp_path}/state.db"
    async with Bench(url=url) as bench:
        await bench.fill()
        await bench.run(lambda store: store.delete("b"))
    async with Bench(url=url) as bench:
        assert await bench.scan() == {"a": ROWS["a"], "c": ROWS["c"]}
        assert await bench.run(lambda store: store.get("a")) == ROWS["a"]
        assert await bench.run(lambda store: store.get("b")) is None


async def test_a_turn_reads_its_own_writes_and_a_failed_one_leaves_none(bench):
    await bench.fill()

    async def change_then_fail(store):
        store.put("d", Issue("new"))
        store.delete("a")
        raise Permanent(f"saw {list(await store.scan())} and outside {len(await bench.kernel.scan('stores'))}")

    with pytest.raises(Permanent, match=r"saw \['b', 'c', 'd'\] and outside 3"):
        await bench.run(change_then_fail)
    assert await bench.scan() == ROWS


async def test_racing_turns_lose_no_update_and_see_no_phantom(bench):
    both = anyio.Event()
    arrived = []

    async def number_next(store):
        arrived.append(count := len(await store.scan()))
        if len(arrived) == 2:
            both.set()
        await both.wait()
        store.put(str(count), Issue("next"))

    async with anyio.create_task_group() as tasks:
        for _ in range(2):
            tasks.start_soon(bench.run, number_next)
    assert list(await bench.scan()) == ["0", "1"]


async def test_any_text_is_a_key_of_its_own(bench):
    keys = ["", "/", "a", "a/", "a/b", "a%2Fb", "%", "%-", "..", "\n", "\0", " ", "é", "e\u0301", "😀", "*.>"]
    keys += ["x" * 160, "x" * 161, "x" * 5000, "x" * 5000 + "y", "/" * 400]
    rows = {key: Issue(key) for key in sorted(keys)}
    await bench.fill(rows, PRIVATE, "s/" * 256)
    assert list((await bench.scan(PRIVATE, "s/" * 256)).items()) == list(rows.items())
    for key in keys:
        assert await bench.run(lambda store, key=key: store.get(key), PRIVATE, "s/" * 256) == Issue(key)


async def test_scopes_are_kept_apart_and_each_lies_under_one_prefix(bench):
    for scope in ("acme", "acme/stores/private"):
        await bench.fill({"k": Issue(scope)}, PRIVATE, scope)
    await bench.fill({"k": Issue("shared")}, ISSUES, "acme")
    assert await bench.scan(PRIVATE, "acme") == {"k": Issue("acme")}
    assert await bench.scan(PRIVATE, "other") == {}
    assert await bench.scan(ISSUES, "other") == {"k": Issue("shared")}
    assert list(await bench.kernel.scan("scopes/acme")) == ["scopes/acme/stores/private/k"]
    with pytest.raises(Permanent, match='"private" is scoped, and this turn has no scope'):
        await bench.scan(PRIVATE)


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        (7, Issue("x"), "must be text, not 7"),
        ("\ud800", Issue("x"), "cannot be stored as JSON"),
        ("k", {"title": "x"}, "must be of type Issue, not dict"),
        ("k", Issue("x", votes="many"), r"Expected `int`, got `str` - at `\$.votes`"),
        ("k", Issue(object()), "does not fit Issue"),
    ],
    ids=["key", "surrogate", "type", "field", "no-json"],
)
async def test_a_row_that_could_not_be_read_back_is_refused(bench, key, value, problem):
    with pytest.raises(Permanent, match=problem):
        await bench.fill({key: value})
    assert await bench.scan() == {}


class Task(msgspec.Struct):
    name: str
    points: int


UPGRADES = {1: lambda old: {**old, "name": old["title"]}, 2: lambda old: Task(old["name"], old["votes"] * 10)}


async def test_rows_of_every_older_version_are_upgraded_and_newer_ones_refused(bench):
    newest = Collection("issues", Task, version=3, upgrades=UPGRADES)
    await bench.fill({"old": Issue("first", 2)})
    await bench.fill({"new": Task("second", 1)}, newest)
    assert await bench.scan(newest) == {"new": Task("second", 1), "old": Task("first", 20)}
    assert await bench.run(lambda store: store.get("old")) == Issue("first", 2)
    with pytest.raises(Permanent, match=r"'new' of collection \"issues\" is at version 3, .* reads up to 1"):
        await bench.scan()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "raise its version and add an upgrade"),
        ({"version": 3, "upgrades": {1: UPGRADES[1]}}, r"add upgrades\[2\]"),
        ({"version": 2, "upgrades": {1: lambda old: old["nope"]}}, r"upgrades\[1\] failed on the row 'a'.*KeyError"),
        ({"version": 2, "upgrades": {1: lambda old: None}}, "check its upgrades"),
    ],
)
async def test_a_missing_or_broken_upgrade_is_named_and_loses_nothing(bench, options, problem):
    await bench.fill()
    with pytest.raises(Permanent, match=problem):
        await bench.scan(Collection("issues", Task, **options))
    assert await bench.scan() == ROWS


@pytest.mark.parametrize(
    ("name", "kind", "options", "problem"),
    [
        ("a/b", Issue, {}, "name is 1 to 64"),
        ("a", dict, {}, "needs a msgspec.Struct"),
        ("a", Issue, {"version": 0}, "count from 1"),
        ("a", Issue, {"version": 2, "upgrades": {2: dict}}, "would never run"),
    ],
)
def test_a_wrong_collection_is_refused_where_it_is_declared(name, kind, options, problem):
    with pytest.raises(InvalidInput, match=problem):
        Collection(name, kind, **options)


async def test_queries_filter_order_and_limit(bench):
    await bench.fill()
    for where, options, keys in [
        ([Filter("votes", "==", 5)], {}, "ac"),
        ([Filter("votes", "!=", 5)], {}, "b"),
        ([Filter("votes", ">", 5)], {}, "b"),
        ([Filter("votes", "<=", 5), Filter("labels", "contains", "ui")], {}, "c"),
        ([Filter("title", "contains", "crash"), lambda issue: issue.author is None], {}, "c"),
        ([Filter("author.name", "in", ["bo", "cy"])], {}, "b"),
        ([Filter("author", "==", {"name": "ann"})], {}, "a"),
        ([Filter("author", "==", None)], {}, "c"),
        ([Filter("level", "==", "high"), Filter("level", "==", Level.HIGH)], {}, "a"),
        ([Filter("cost", "==", 0.1), Filter("cost", ">=", "0.1")], {}, "a"),
        ([Filter("dueAt", "<", "2025-01-01T10:00:00Z"), Filter("due_at", "<", NOON)], {}, "b"),
        ([], {"order_by": "due_at"}, "bac"),
        ([], {"order_by": "due_at", "descending": True}, "abc"),
        ([], {"order_by": "votes", "descending": True, "limit": 2}, "ba"),
        ([], {"descending": True}, "cba"),
        ([], {"limit": 0}, ""),
    ]:
        found = await bench.run(lambda store, where=where, options=options: store.query(*where, **options))
        assert list(found.items()) == [(key, ROWS[key]) for key in keys], (where, options)


async def test_a_wrong_query_is_refused_rather_than_empty(bench):
    await bench.fill()
    for where, options, problem in [
        ([Filter("vote", "==", 5)], {}, 'no field "vote". It has: title, votes'),
        ([Filter("author.__class__", "==", 5)], {}, 'Author has no field "__class__"'),
        ([Filter("votes", "=", 5)], {}, 'no op "="'),
        ([Filter("votes", "<", "5")], {}, '"votes" is of type int'),
        ([Filter("due_at", "<", "soon")], {}, '"due_at" is of type datetime'),
        ([Filter("title", "in", "abc")], {}, "needs a list"),
        ([{"votes": 5}], {}, "a function or a Filter"),
        ([], {"order_by": "author"}, 'cannot be ordered by "author"'),
        ([], {"limit": -1}, "0 or more"),
    ]:
        with pytest.raises(Permanent, match=problem):
            await bench.run(lambda store, where=where, options=options: store.query(*where, **options))


async def test_a_tool_gets_the_service_and_its_writes_go_with_its_call():
    @tool(effect="none")
    async def file(title: str, turn: Turn, stores: Stores) -> None:
        stores.open(turn, ISSUES).put(title, Issue(title))
        if title == "bad":
            raise ValueError("no")

    def model(request):
        calls = [ToolCall("", "file", {"title": title}) for title in ("good", "bad")]
        return calls if len(request.messages) == 1 else "done"

    async with Bench(file, **scripted(model)) as bench:
        assert list(bench.kernel.mounts.tools["file"].input_schema["properties"]) == ["title"]
        assert isinstance(await bench.kernel.run("agent:default", "go"), Committed)
        assert await bench.scan() == {"good": Issue("good")}


@provide
def issues() -> Collection[Issue]:
    return ISSUES


@provide
def private() -> Collection:
    return PRIVATE


def with_tools(**enabled):
    return Bench(issues, private, plugin={"stores": enabled})


NOTE = [{"name": "text", "type": "string"}, {"name": "__class__", "type": "integer", "required": False}]


@pytest.mark.parametrize(
    ("enabled", "names"),
    [({}, ""), ({"query": True}, "get list query"), ({"define": True}, "define delete get list put query")],
)
async def test_tools_are_off_until_enabled(enabled, names):
    async with with_tools(**enabled) as bench:
        mounted = sorted(name for name in bench.kernel.mounts.tools if name.startswith("store_"))
        assert mounted == [f"store_{name}" for name in names.split()]


async def test_an_agent_reads_provided_collections_within_its_scope_and_cannot_write_them():
    async with with_tools(query=True, define=True) as bench:
        await bench.fill()
        await bench.fill(ROWS, PRIVATE, "acme")
        [listed] = await bench.call("store_list")
        assert (listed["name"], listed["writable"], listed["schema"]["required"]) == ("issues", False, ["title"])
        where = [{"field": "labels", "op": "contains", "value": "bug"}]
        found = await bench.call("store_query", collection="issues", where=where, limit=1, offset=1)
        assert (found["total"], [row["key"] for row in found["rows"]]) == (2, ["c"])
        assert (await bench.call("store_get", "acme", collection="private", key="b"))["title"] == "dark mode"
        assert await bench.call("store_get", "other", collection="private", key="b") is None
        for name, args in [
            ("store_put", {"collection": "issues", "key": "a", "value": {"title": "x"}}),
            ("store_delete", {"collection": "issues", "key": "a"}),
            ("store_define", {"name": "issues", "fields": NOTE}),
        ]:
            with pytest.raises(Permanent, match="belongs to a plugin"):
                await bench.call(name, **args)
        assert await bench.scan() == ROWS


async def test_no_name_takes_an_agent_to_rows_that_were_not_offered():
    async with with_tools(define=True) as bench:
        await bench.fill()
        with pytest.raises(Permanent, match='no collection "issues"'):
            await bench.call("store_query", collection="issues")
        await bench.call("store_define", name="issues", fields=NOTE)
        await bench.call("store_put", collection="issues", key="a", value={"text": "mine"})
        assert (await bench.call("store_query", collection="issues"))["total"] == 1
        assert await bench.scan() == ROWS


async def test_an_agent_defines_fills_and_extends_a_collection_of_its_scope():
    async with with_tools(define=True) as bench:
        await bench.call("store_define", "acme", name="notes", fields=NOTE[:1], description="Notes.")
        await bench.call("store_put", "acme", collection="notes", key="a/1", value={"text": "one"})
        await bench.call("store_define", "acme", name="notes", fields=NOTE)
        await bench.call("store_put", "acme", collection="notes", key="b", value={"text": "two", "__class__": 2})
        found = await bench.call("store_query", "acme", collection="notes", order_by="__class__")
        assert found["rows"] == [
            {"key": "b", "value": {"text": "two", "__class__": 2}},
            {"key": "a/1", "value": {"text": "one", "__class__": None}},
        ]
        await bench.call("store_delete", "acme", collection="notes", key="b")
        assert await bench.call("store_get", "acme", collection="notes", key="b") is None
        assert [each["description"] for each in await bench.call("store_list", "acme")] == ["Notes."]
        assert await bench.call("store_list", "other") == await bench.call("store_list") == []
        assert await bench.kernel.scan() == await bench.kernel.scan("scopes/acme")


async def test_an_agent_is_told_what_is_wrong_with_a_definition_or_a_row():
    async with with_tools(define=True) as bench:
        await bench.call("store_define", name="notes", fields=NOTE)
        for name, args, problem in [
            ("store_define", {"name": "notes", "fields": NOTE[:1]}, "repeat its fields"),
            ("store_define", {"name": "notes", "fields": [*NOTE, {"name": "n", "type": "list"}]}, "not required"),
            ("store_define", {"name": "a/b", "fields": NOTE}, "name is 1 to 64"),
            ("store_define", {"name": "x", "fields": NOTE * 2}, "its own name"),
            ("store_define", {"name": "x", "fields": []}, "at least one field"),
            ("store_put", {"collection": "notes", "key": "k", "value": {"text": 1}}, "Expected `str`"),
            ("store_put", {"collection": "notes", "key": "k", "value": {"text": "", "x": 1}}, "unknown field `x`"),
            ("store_put", {"collection": "note", "key": "k", "value": {}}, "There are: notes"),
        ]:
            with pytest.raises(Permanent, match=problem):
                await bench.call(name, **args)
