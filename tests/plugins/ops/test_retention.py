import re

import anyio
import pytest

from quiesce import Event, InvalidInput, Permanent, PluginError, Turn, admin, handler, tool
from quiesce.contracts.control import Children, Timers
from quiesce.lowlevel import seconds_in
from quiesce_plugins.ops.inspector._recorded import read_traces
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store
from tests.plugins.agents.test_agent import Replies, calling
from tests.plugins.rig import running


@handler
async def work(turn: Turn, event: Event, children: Children, timers: Timers):
    match event.data:
        case "map":
            await children.map(turn, "test.work", [None] * 3, limit=2)
        case "timer":
            await timers.set(turn, "t", "rang", after=3000)
        case "wait":
            await turn.wait("never")
        case "fail":
            raise Permanent("bad order")
    return turn.number


async def fill(kernel):
    for data in ("map", "timer", "timer", "timer", "wait", "fail"):
        await kernel.run("test.work", data, session=data, through_waits=data == "map")


@pytest.mark.parametrize(
    ("retention", "left", "dead"),
    [
        ({}, 14, 1),
        ({"children": "2m"}, 7, 1),
        ({"timers": 120}, 12, 1),
        ({"sessions": "2 minutes", "children": "1d"}, 10, 1),
        ({"sessions": 120, "dead_letters": 120}, 2, 0),
    ],
)
async def test_only_what_is_finished_old_and_given_an_age_is_removed(retention, left, dead):
    async with running(work, retention=retention) as kernel:
        await fill(kernel)
        await anyio.sleep(100)
        assert len(await kernel.sessions()) == 14
        await anyio.sleep(60)
        assert (len(await kernel.sessions()), len(await admin.dead_letters(kernel))) == (left, dead)
        assert await admin.backlog(kernel) == 2 and ("fail" in await kernel.sessions()) == bool(dead)


async def test_nothing_is_left_of_a_session_and_its_name_can_be_used_again():
    async with running(
        work, store=(store := new_store()), retention={"sessions": 20}, worker={"retention": 20}
    ) as kernel:
        for _ in range(2):
            assert (await kernel.run("test.work", "map", session="s", scope="ann", through_waits=True)).result == 1
            await anyio.sleep(70)
            assert not await store.ledger.logs("") and [*await kernel.scan()] == ["retention/swept"]


@pytest.mark.parametrize("mark", [False, True])
async def test_a_message_that_meets_the_removal_of_its_session_is_handled_once(mark):
    async with running(work, store=distant(new_store(), 0.002), worker={"retention": 1e-6, "lease": 600}) as kernel:
        for step in range(-10, 25):
            await kernel.run("test.work", session=(name := f"s{step}"))
            seen = await admin.session_status(kernel, name)
            if mark:
                await admin.expire_session(kernel, seen)

            async def remove(seen=seen, step=step):
                await anyio.sleep(max(-step / 1000, 0))
                await (admin.reclaim(kernel) if mark else admin.expire_session(kernel, seen))

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(remove)
                await anyio.sleep(max(step / 1000, 0))
                await kernel.send("test.work", "late", session=name)
            await kernel.idle()
            assert [turn.event.data for turn in await kernel.history(name)] in (["late"], [None, "late"])
            await admin.delete_session(kernel, name)
            await admin.reclaim(kernel)


async def test_old_turns_go_from_a_session_that_lives_on():
    async with running(work, retention={"turns": 100}) as kernel:
        for _ in range(30):
            await kernel.run("test.work", session="s")
            await anyio.sleep(10)
        assert 9 <= len(await kernel.history("s")) <= 12
        await kernel.run("test.work", "wait", session="s")
        await anyio.sleep(300)
        await kernel.put("never", 1)
        await kernel.idle()
        assert [turn.number for turn in await kernel.history("s")] == [30, 31]


async def test_the_sessions_of_an_old_turn_go_with_it_so_a_deletion_leaves_none():
    async with running(work, retention={"turns": 100}) as kernel:
        await kernel.run("test.work", "map", session="s", through_waits=True)
        of_the_first = set(await kernel.sessions()) - {"s"}
        await anyio.sleep(90)
        for _ in range(2):
            await kernel.run("test.work", "map", session="s", through_waits=True)
        await anyio.sleep(30)
        left = set(await kernel.sessions())
        assert len(left) == 1 + 2 * len(of_the_first) and not left & of_the_first
        await admin.delete_session(kernel, "s")
        assert await kernel.sessions() == []


async def test_old_recordings_and_handles_go_and_newer_ones_stay_whole():
    @tool(effect="none")
    async def report() -> str:
        return "x" * 20_000

    model = Replies(*[[calling("report")], "done"] * 3)
    config = {"retention": {"recordings": 100, "handles": 100}, "plugin": {"inspector": {"record": True}}}
    async with running(report, model=model, **config) as kernel:
        for pause in (80, 60, 0):
            await kernel.run("agent:default", "go", session="s")
            await anyio.sleep(pause)
        turns = await kernel.history("s")
        traces = [await read_traces(kernel, "s", None, turn.id, turn.number) for turn in turns]
        assert [len(each) for each in traces] == [0, 1, 1]
        assert [bytes(each[0].calls[0].args).count(b'"go"') for each in traces[1:]] == [2, 3]
        handles = [re.search(r"result_\w{16}", str(turn.log))[0] for turn in turns]
        assert [await kernel.get(f"handles/{handle}") is not None for handle in handles] == [False, True, True]


@pytest.mark.parametrize(
    ("retention", "said"),
    [({"session": 5}, 'mean "sessions"'), ({"sessions": "a month"}, "is not an age"), ({"sessions": 0}, "more than 0")],
)
async def test_a_mistake_in_an_age_is_refused(retention, said):
    with pytest.raises(PluginError, match=said):
        async with running(retention=retention):
            pass


def test_an_age_is_read_as_people_write_it():
    ages = [90, 90.0, "90", "90s", "1.5m", "1.5 min", "90 seconds", " 90 secs "]
    assert {*map(seconds_in, ages)} == {90} and seconds_in("2 weeks") == seconds_in("14d") == seconds_in("336h")
    for unclear in ("1 month", "3M", "-5", "1d12h", "", float("nan")):
        with pytest.raises(InvalidInput):
            seconds_in(unclear)
