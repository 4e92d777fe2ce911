"""What an operator can see of sessions and dead letters, and do about them."""

from collections import Counter

import anyio
import pytest

from quiesce import CallError, Event, InvalidInput, Permanent, Turn, admin, handler, tool
from quiesce.contracts.control import Children
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store
from tests.plugins.rig import running


@tool
async def pay(seconds: float = 0) -> None:
    await anyio.sleep(seconds)


@tool
async def guarded() -> None: ...


@handler
async def work(turn: Turn, event: Event, children: Children):
    match event.data:
        case "key":
            await turn.call("pay")
            turn.undo("pay", {"seconds": 1000})
            await turn.wait("answer", timeout=500)
        case "time":
            await turn.sleep(100)
        case "limit" | "running":
            await turn.call("pay", {"seconds": 1000})
        case "approval":
            await turn.call("guarded")
        case "child":
            await children.run(turn, "test.work", "time")
        case "retry":
            raise ConnectionError("the bank is down")
        case "fail":
            raise Permanent("bad order")


CONFIG = {"permissions": {"ask": ["guarded"]}, "limits": [{"tool": "pay", "concurrency": 1}], "worker": {"backoff": 40}}
KINDS = ["key", "time", "approval", "child", "retry", "running", "limit"]


@pytest.fixture
async def stuck():
    async with running(work, pay, guarded, **CONFIG) as kernel:
        await kernel.run("test.work", "fail", session="key")
        for kind in KINDS:
            await kernel.send("test.work", kind, session=kind)
            await anyio.sleep(1)
        await kernel.send("absent", session="handler")
        await kernel.send("test.work", session="key")
        await kernel.run("test.work", session="done", scope="ann")
        yield kernel


async def test_a_session_says_what_it_waits_for_since_when_and_until_when(stuck):
    found = {name: await admin.session_details(stuck, name) for name in [*KINDS, "handler", "done"]}
    waits = {name: [wait.kind for wait in details.waits] for name, details in found.items()}
    assert waits == {name: [] if name in ("running", "done") else [name] for name in found}
    assert [round(found[name].waits[0].since) for name in KINDS[:5]] == [0, 1, 2, 3, 4]
    assert [found[name].wakes and round(found[name].wakes) for name in ("key", "time", "limit")] == [500, 101, None]
    key, child = found["key"], found["child"]
    assert (key.waits[0].key, key.queued, key.queue[0].handler, key.undos) == ("answer", 1, "test.work", ["pay"])
    assert [(call.name, call.state) for call in key.calls] == [("pay", "done")] and key.errors[0].error == "bad order"
    assert [(call.state, round(call.since)) for call in found["running"].calls] == [("running", 5)]
    assert [(each.name, each.waits[0].kind) for each in child.children] == [(child.waits[0].about, "time")]
    assert "the bank is down" in found["retry"].errors[0].error and found["limit"].waits[0].about == "tool pay"
    with pytest.raises(InvalidInput, match='Did you mean "limit"'):
        await admin.session_details(stuck, "limt")


async def test_a_hold_keeps_its_start_and_a_turn_that_is_being_undone_says_so(stuck):
    await stuck.cancel("key")
    await anyio.sleep(200)
    assert round((await admin.session_details(stuck, "limit")).waits[0].since) == 6
    undoing = await admin.session_details(stuck, "key")
    assert [wait.kind for wait in undoing.waits] == ["undo"] and undoing.children[0].waits[0].kind == "limit"


async def test_sessions_are_found_by_state_handler_scope_and_age_and_counted(stuck):
    async def names(**filters):
        return [each.name for each in await admin.find_sessions(stuck, **filters) if "-" not in each.name]

    assert await names(states=["waiting"]) == ["approval", "child", "key", "limit", "time"]
    assert await names(states=["limit", "committed"]) == ["done", "limit"]
    assert await names(states=["busy"], handler="test.*") == ["retry", "running"]
    assert await names(before=1.5) == ["key", "time"] and await names(since=6.5, scope="ann") == ["done"]
    assert await names(after="done", limit=2) == ["handler", "key"]
    census = await admin.census(stuck)
    assert (census.backlog, census.busy, census.dead_letters, census.workers, census.unrouted) == (10, 2, 1, 1, 0)
    assert census.waits == {"key": 1, "time": 2, "approval": 1, "child": 1, "retry": 1, "limit": 1}
    assert (round(census.oldest_turn), round(census.oldest_busy)) == (0, 5)


async def test_a_census_and_a_page_cost_nothing_for_the_sessions_that_they_pass_over():
    async with running(work, store=(store := distant(new_store(), 0))) as kernel:
        for number in range(150):
            await kernel.run("test.work", "fail" if number % 2 else None)
        await kernel.run("test.work", "time")
        for look in (
            admin.census(kernel),
            admin.find_sessions(kernel, states=["waiting"]),
            admin.find_sessions(kernel, limit=2),
            admin.dead_letters(kernel, limit=2),
        ):
            store.services[Counter].clear()
            assert await look and store.services[Counter].total() < 25


async def test_dead_letters_are_filtered_and_paged():
    async with running(work, worker={"retries": 0}) as kernel:
        for number in range(5):
            await kernel.run("test.work", "fail" if number % 2 else "retry", session=f"s{number}")
            await anyio.sleep(10)

        async def sessions(**filters):
            return [letter.session for letter in await admin.dead_letters(kernel, **filters)]

        assert await sessions(error="BANK", handler="test.*") == ["s0", "s2", "s4"]
        assert await sessions(session="s[12]") == await sessions(since=5, before=25) == ["s1", "s2"]
        first = await admin.dead_letters(kernel, limit=3)
        assert sorted([each.session for each in first] + await sessions(after=first[-1].id)) == await sessions()


@pytest.fixture
def order():
    calls = Counter()

    @tool
    async def act(what: str) -> None:
        calls[what] += 1
        if what == "ship" and calls[what] == 1:
            raise CallError("the carrier is down")

    @handler
    async def order(turn: Turn, event: Event, children: Children):
        if event.data == "parent":
            await turn.call("act", {"what": "plan"})
            return await children.run(turn, "test.order", None)
        await turn.call("act", {"what": "charge"})
        if event.data == "undo":
            turn.undo("act", {"what": "refund"})
        await turn.call("act", {"what": "ship"})

    return calls, act, order


async def retry_all(kernel, **how):
    for letter in await admin.dead_letters(kernel):
        await admin.retry_dead_letter(kernel, letter.id, **how)
    await kernel.idle()
    return await admin.dead_letters(kernel)


@pytest.mark.parametrize("data", [None, "parent"])
async def test_a_retry_can_make_just_the_call_that_failed_again(order, data):
    calls, *members = order
    async with running(*members) as kernel:
        await kernel.run("test.order", data, through_waits=True)
        assert (await retry_all(kernel))[0].failed_calls in (["act"], ["wait()"])
        assert calls["ship"] == 1 and not await retry_all(kernel, again=True)
        assert calls - Counter(plan=1) == {"charge": 1, "ship": 2} and await admin.backlog(kernel) == 0


async def test_a_turn_that_has_been_undone_is_retried_only_afresh(order):
    calls, *members = order
    async with running(*members) as kernel:
        await kernel.run("test.order", "undo")
        with pytest.raises(InvalidInput, match="have been undone"):
            await retry_all(kernel, again=True)
        assert not await retry_all(kernel, fresh=True) and calls == {"charge": 2, "ship": 2, "refund": 1}
