"""What the console's routes answer, without a server or a browser, in virtual time."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import msgspec
import pytest

from quiesce import Event, InvalidInput, Permanent, Turn, admin, handler, on
from quiesce.console import Member
from quiesce.contracts.keys import recordings
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Request, ToolSpec
from quiesce.drivers import Driver
from quiesce_plugins.ops.inspector._access import Access
from quiesce_plugins.ops.inspector._api import Api
from quiesce_plugins.ops.inspector._causes import cause_of
from quiesce_plugins.ops.inspector._routes import routes
from quiesce_plugins.ops.inspector.views import view_routes
from quiesce_plugins.ops.inspector.watching import watching
from tests.kernel import rig as bare
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store
from tests.plugins.rig import running

RECORDED = {"plugin": {"inspector": {"record": True}}}


@handler(name="work", retries=0)
async def work(turn: Turn, event: Event):
    if event.data == "fail":
        raise Permanent(f"order '{turn.session}' is 3 days late")
    if isinstance(event.data, str):
        return await turn.wait(event.data)
    await anyio.sleep(event.data or 0)
    turn.record_usage(input_tokens=10, cost=0.25)


@handler(name="ask")
async def ask(turn: Turn, event: Event):
    said, instructions, tools = event.data
    messages = [Message("user", [Text(text)]) for text in said]
    await turn.call("model:default", {"request": Request(messages, instructions, [ToolSpec(*t, {}) for t in tools])})


@on("chain", session="chain")
async def chain(turn: Turn, event: Event):
    if event.data == "start":
        await turn.wait("go")
        turn.emit("chain", "end")


@asynccontextmanager
async def console(kernel):
    async with watching(kernel) as deployment:
        answers = routes(Api(deployment, lambda: False)) | view_routes(deployment, lambda: False)

        async def request(line, **given):
            [route] = [each for each in answers if f"{each.method} {each.path}".removeprefix("GET ") == line]
            access = Access(deployment, Member("ann", "operator", "all"))
            answer = await answers[route](msgspec.convert(given, route.takes), access)
            return msgspec.json.decode(msgspec.json.encode(answer))

        yield request


async def names(get, **query):
    return [each["name"] for each in (await get("/page/sessions", **query))["sessions"]]


class Counted:
    """A ledger that pages, and counts the keys, names and records that it hands out."""

    def __init__(self, ledger):
        self._ledger, self.count = ledger, 0

    def __getattr__(self, name):
        method = getattr(self._ledger, name)

        async def ask(*args):
            found = await method(*args)
            self.count += len(found) if isinstance(found, list) else 1
            return found

        return ask


async def test_a_page_reads_no_more_from_a_ledger_that_holds_four_times_as_much():
    async def costs(size):
        store = new_store()
        async with running(work, ask, chain, model=lambda request: "ok", store=store, **RECORDED) as worker:
            for number in range(size):
                await worker.run("work", session=f"s{number}")
                await worker.run("ask", [[str(number)], "", []], session="long")
                await worker.put(f"stores/rows/{number}", number)
                await anyio.sleep(1)
                await worker.emit("chain")
            await worker.idle()
        counted = Driver(Counted(store.ledger), store.bus)
        async with bare.running(store=counted, role="client") as kernel, console(kernel) as get:
            await anyio.sleep(1)
            found, [frame] = {}, (await get("/page/turn", session="long", number=size // 2))["frames"]
            for route, query in {
                "/api/overview": {},
                "/api/session": {"session": "long"},
                "/page/sessions": {"q": "S"},
                "/page/session": {"session": "long"},
                "/page/turn": {"session": "long", "number": size // 2},
                "/page/request": {"session": "long", "number": size // 2, "call": frame["id"]},
                "/page/events": {},
                "/page/state": {"collection": "stores/rows"},
            }.items():
                before = counted.ledger.count
                await get(route, **query)
                found[route] = counted.ledger.count - before
            return found

    small, large = await costs(60), await costs(240)
    for route, read in large.items():
        assert 0 < read <= small[route] + 16, route  # a bisection takes a few steps more


async def test_charts_count_each_turn_once_whenever_the_console_starts_and_whatever_notice_is_lost():
    async with running(work, store=(store := new_store())) as worker:
        for seconds in (1, 2, 3, 40):
            await worker.run("work", seconds, session="early", scope="ann")
        async with bare.running(store=store, role="client") as kernel, console(kernel) as get:
            await worker.run("work", "fail", session="late")
            assert await names(get) == ["late", "early"]
            store.bus.publish = lambda topic, payload: None
            await worker.run("work", 0, session="early")
            await admin.delete_session(worker, "late")
            for _ in range(2):
                await anyio.sleep(5)
                chart = (await get("/api/overview", by="scope"))["chart"]
            assert await names(get) == ["early"]
    totals = {group["name"]: group["total"] for group in chart["groups"]}
    assert [totals["ann"][figure] for figure in ("turns", "failed", "tokens", "cost")] == [5, 0, 50, 1.25]
    assert [totals["ann"][figure] for figure in ("p50", "p95")] == pytest.approx([2, 40], rel=0.02)
    assert (totals[""]["failed"], chart["all"]["total"]["turns"]) == (1, 6)


async def test_a_search_pages_through_old_names_newest_first():
    async with bare.running(work) as kernel, console(kernel) as get:
        for number in range(620):
            await kernel.run("work", 0.1, session=f"Straße-{number}" if number < 60 else f"new-{number}")
        await admin.delete_session(kernel, "Straße-2")
        first = await get("/page/sessions", q="STRASSE")
        rest = await names(get, q="STRASSE", **dict(zip(("time", "name"), first["next"], strict=True)))
    expected = [f"Straße-{number}" for number in range(59, -1, -1) if number != 2]
    assert [each["name"] for each in first["sessions"]] + rest == expected


async def test_the_overview_says_what_holds_each_session_and_counts_unrouted_events():
    async with running(work, store=(store := new_store())) as worker:
        for key in ("set", "unset"):
            await worker.run("work", key, session=key)
    async with bare.running(work, store=store, role="inspector") as kernel, console(kernel) as get:
        await kernel.put("set", 1)
        await kernel.emit("anything")
        overview = await get("/api/overview")
        assert [each["routed"] for each in (await get("/page/events"))["events"]] == [False]
    assert (overview["workers"], overview["unrouted"], overview["backlog"]) == (0, 1, 2)
    assert {each["name"]: each["waits"][0]["kind"] for each in overview["stuck"]} == {"set": "handler", "unset": "key"}


async def test_an_action_that_is_repeated_does_no_more():
    async with running(work) as kernel, console(kernel) as call:
        first, second = [(await kernel.send("work", "never", session="s"))[1] for _ in range(2)]
        for cancelled in (True, False):
            assert await call("POST /api/cancel", session="s", turn=first) == {"cancelled": cancelled}
            await anyio.sleep(1)
        assert (await admin.session_status(kernel, "s")).turn == second

        for session in ("a", "b"):
            await kernel.run("work", "fail", session=session)
        [group] = (await call("/page/dead"))["groups"]
        assert group["error"] == "order … is … days late"
        order = {"action": "retry", "handler": "work", "cause": group["cause"], "through": group["time"]}
        for done in (2, 0):
            await anyio.sleep(1)
            assert (await call("POST /page/dead", **order))["done"] == done
        seen = {field: group["letters"][0][field] for field in ("id", "time")}
        for route in ("POST /api/retry", "POST /api/discard"):
            with pytest.raises(InvalidInput, match="has failed again"):
                await call(route, **seen)


@pytest.mark.parametrize("with_shapes", [True, False], ids=["today's recordings", "the first release's"])
async def test_a_request_says_how_it_differs_from_the_one_before(with_shapes):
    async with running(ask, model=lambda request: "ok", **RECORDED) as kernel, console(kernel) as get:
        await kernel.run("ask", [["a"], "Be kind.\nBe brief.", [["x", "1"], ["y", "1"]]], session="s")
        await kernel.run("ask", [["a", "b", "c"], "Be kind.\nBe exact.", [["y", "2"], ["z", "1"]]], session="s")
        await kernel.run("ask", [["a", "B", "c", "d"], "Be kind.\nBe exact.", [["y", "2"], ["z", "1"]]], session="s")
        for key, recording in {} if with_shapes else (await kernel.scan(recordings("s", None))).items():
            await kernel.put(key, {name: value for name, value in recording.items() if name != "shapes"})
        found = []
        for number in (1, 2, 3):
            [asked] = (await get("/page/turn", session="s", number=number))["context"]["requests"]
            found.append(await get("/page/request", session="s", number=number, call=asked["frame"], limit=2))
    assert asked["tokens"]["instructions"] == 4 and found[2]["rest"]["instructions"] == "Be kind.\nBe exact."
    assert found[0]["changes"] is None and [each["content"][0]["text"] for each in found[1]["messages"]] == ["c", "b"]
    assert found[1]["changes"]["tools"] == {"added": ["z"], "removed": ["x"], "changed": ["y"]}
    assert found[1]["changes"]["instructions"][-2:] == ["-Be brief.", "+Be exact."]
    assert [each["changes"]["added"] for each in found[1:]] == [2, None]


async def test_a_cause_that_lies_far_back_is_found_when_it_is_asked_for():
    async with running(chain) as kernel, console(kernel) as get:
        await kernel.emit("chain", "start")
        for _ in range(700):
            await kernel.emit("noise")
        await anyio.sleep(1)
        await kernel.put("go", 1)
        await kernel.idle()
        for all_causes, found in ((False, ["end"]), (True, ["start", "end"])):
            turn = await get("/page/turn", session="chain", number=2, all_causes=all_causes)
            assert [each["data"] for each in turn["causes"]] == found


@pytest.mark.parametrize(
    ("field", "op", "value", "found"),
    [
        ("n", "==", "9007199254740993", ["a"]),
        ("n", "==", "1", ["c"]),  # the text "1", and not true
        ("n", "<", "9007199254740993", ["b", "c"]),
        ("by.name", "contains", "ADA", ["a"]),
        ("", "contains", "d", ["a", "d"]),
        ("n", "!=", "true", ["a", "b", "c"]),
    ],
)
async def test_a_filter_compares_exactly(field, op, value, found):
    rows = {"a": {"n": 2**53 + 1, "by": {"name": "Ada"}}, "b": {"n": 2**53}, "c": {"n": "1"}, "d": {"n": True}}
    async with bare.running() as kernel, console(kernel) as get:
        for key, row in (rows | {"folder/a": rows["a"]}).items():
            await kernel.put(f"rows/{key}", row)
        page = await get("/page/state", collection="rows", field=field, op=op, value=value)
    assert [row["name"] for row in page["rows"]] == found


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("HTTP 404 for order 503", "HTTP 404 for order …"),
        ("Server error '502 Bad Gateway' for url 'http://shop/7'", "Server error 502 for url …"),
        ("Error code: 429 after 3 tries", "Error code: 429 after … tries"),
        ("503 Service Unavailable", "503 Service Unavailable"),
        ("the carrier answered 410.", "the carrier answered 410"),
        ("it got 404.50 and 4040", "it got … and …"),
    ],
)
def test_a_cause_keeps_an_http_status_and_no_other_number(error, cause):
    assert cause_of(SimpleNamespace(error=error)) == cause


async def test_a_turn_with_no_recording_says_only_what_is_known_of_why():
    async def hint(kernel):
        async with console(kernel) as get:
            return (await get("/page/turn", session="s", number=1))["hint"]

    async with running(work, store=(store := new_store())) as kernel:
        await kernel.run("work", session="s")
        assert "Set `record = true`" in await hint(kernel)
    async with bare.running(store=store, role="client") as kernel:
        assert "is not known" in await hint(kernel)
    async with running(work, store=store, **RECORDED) as kernel:
        assert "the workers record now" in await hint(kernel)
