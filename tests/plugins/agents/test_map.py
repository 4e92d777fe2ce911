from collections import Counter

import anyio
import pytest

from quiesce import CallError, Event, Permanent, Turn, admin, handler, tool
from quiesce.contracts.control import Children
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store
from tests.plugins.control.test_limits import Gauge
from tests.plugins.rig import running


@pytest.fixture
def gauge():
    return Gauge()


@pytest.fixture
def members(gauge):
    """A child takes as many seconds as its input says, and fails if that is negative."""

    @tool
    async def act(what: str) -> None:
        with gauge.inside(what):
            pass

    @handler
    async def item(turn: Turn, event: Event):
        with gauge.inside("item", "items"):
            await anyio.sleep(abs(event.data))
        if event.data < 0:
            raise Permanent(f"item {event.data} is bad")
        await turn.call("act", {"what": "effect"})
        return [event.data, turn.scope, turn.context["origin"]["session"]]

    @handler
    async def work(turn: Turn, event: Event, children: Children):
        gauge.now["runs"] += 1
        turn.undo("act", {"what": "undo"})
        results = await children.map(turn, "test.item", **event.data)
        return [each.code if isinstance(each, CallError) else each for each in results]

    return act, item, work


def names(gauge):
    return [name for _, name in gauge.starts]


async def run(kernel, **options):
    return await kernel.run("test.work", options, session="s{0}", scope="ann", id="m", through_waits=True)


async def test_a_limit_is_kept_full_and_never_passed_and_the_parent_runs_twice(members, gauge):
    inputs = [20, *[1] * 59]
    async with running(*members) as kernel:
        assert (await run(kernel, inputs=inputs, limit=4)).result == [[n, "ann", "s{0}"] for n in inputs]
        assert gauge.peak["items"] == 4 and gauge.now["runs"] == 2 and anyio.current_time() < 23
        assert names(gauge).count("effect") == 60 and not await kernel.scan()


@pytest.mark.parametrize("limit", [None, 8])
async def test_the_cost_is_linear_in_the_children(members, gauge, limit):
    async def reads_a_child(count):
        store = distant(new_store(), 0)
        async with running(*members, store=store) as kernel:
            await run(kernel, inputs=[1 + n / 10 for n in range(count)], limit=limit)
        return (store.services[Counter]["session commit"] + store.services[Counter]["read"]) / count

    small, gauge.now["runs"] = await reads_a_child(20), 0
    assert await reads_a_child(120) < 1.5 * small and gauge.now["runs"] < 18


@pytest.mark.parametrize("limit", [None, 2])
async def test_without_stop_all_run_and_partial_results_hold_the_failures(members, gauge, limit):
    async with running(*members) as kernel:
        ending = await run(kernel, inputs=[1, -2, 3, -1], limit=limit, partial=True)
        assert [each if isinstance(each, str) else each[0] for each in ending.result] == [1, "error", 3, "error"]
        failed = await kernel.run("test.work", {"inputs": [5, -2, -1], "limit": limit}, through_waits=True)
        assert "item -2 is bad" in failed.error and names(gauge)[-2:] == ["effect", "undo"]


@pytest.mark.parametrize("limit", [None, 3])
async def test_a_stop_cancels_the_rest_before_the_parent_goes_on(members, gauge, limit):
    async with running(*members) as kernel:
        assert "item -2 is bad" in (await run(kernel, inputs=[9, 1, -2, 9, 9, 9], limit=limit, stop=True)).error
        assert anyio.current_time() < 3 and await admin.backlog(kernel) == 0
        await anyio.sleep(30)
        assert [name for name in names(gauge) if name != "item"] == ["effect", "undo"]
        ending = await kernel.run(
            "test.work", {"inputs": [9, -1, 1], "limit": 2, "stop": True, "partial": True}, through_waits=True
        )
        assert ending.result == ["cancelled", "error", "cancelled"]
        await admin.delete_session(kernel, "s{0}")
        assert not await kernel.scan()


@pytest.mark.parametrize("after", [0, 0.005, 0.012, 0.02, 0.03, 0.05, 4.5])
@pytest.mark.parametrize("limit", [None, 3])
async def test_after_a_cancel_no_child_has_an_effect_once_the_parent_is_undone(members, gauge, limit, after):
    async with running(*members, store=distant(new_store(), 0.001)) as kernel:
        await kernel.send("test.work", {"inputs": [*range(1, 20)], "limit": limit}, session="s", id="m")
        await anyio.sleep(after)
        await kernel.cancel("s")
        assert (await kernel.run("test.work", session="s", id="m", through_waits=True)).cancelled
        assert await admin.backlog(kernel) == 0 and anyio.current_time() < after + 2
        await anyio.sleep(30)
        assert names(gauge)[-1:] == (["undo"] if gauge.now["runs"] else [])
        await admin.delete_session(kernel, "s")
        assert not await kernel.scan()


async def test_more_lanes_than_one_turn_starts_and_a_cancelled_lane_ends_the_map(members, gauge, monkeypatch):
    async with running(*members) as kernel:
        monkeypatch.setattr("quiesce_plugins.agents.children._lanes._LANES_A_TURN", 2)
        await kernel.send("test.work", {"inputs": [100] * 9, "limit": 5}, session="s", id="m")
        await anyio.sleep(1)
        assert gauge.now["items"] == 5
        await kernel.cancel(next(name for name in await kernel.sessions() if name.endswith("-4")))
        assert "cancelled" in (await kernel.run("test.work", session="s", id="m", through_waits=True)).error


async def test_a_map_that_an_earlier_release_began_goes_on(members, gauge):
    @handler(name="test.work")
    async def before(turn: Turn, event: Event):
        async with anyio.create_task_group() as tasks:
            for data in event.data["inputs"]:
                tasks.start_soon(turn.call, "child:run", {"handler": "test.item", "data": data})

    async with running(before, store=(store := new_store())) as kernel:
        await kernel.run("test.work", {"inputs": [1, 2, 2]}, session="s{0}", scope="ann", id="m")
    async with running(*members, store=store) as kernel:
        assert [each[0] for each in (await run(kernel)).result] == [1, 2, 2] and names(gauge).count("item") == 3


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"inputs": "ada", "limit": 2}, "needs a list of inputs, not 'ada'"),
        ({"inputs": None}, "needs a list of inputs, not None"),
        ({"inputs": [1], "limit": 0}, "must be 1 or more"),
    ],
)
async def test_a_map_that_cannot_be_meant_starts_no_child(members, gauge, options, said):
    async with running(*members) as kernel:
        assert said in (await run(kernel, **options)).error
    assert "item" not in names(gauge)
