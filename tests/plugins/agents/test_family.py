"""A cancel, a deletion and retention all reach whatever a turn has started, in whatever way."""

from random import Random

import anyio
import pytest

from quiesce import Event, Kernel, QuiesceError, Turn, admin, handler, hookimpl, tool
from quiesce.contracts.control import Children
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store
from tests.plugins.rig import running

WAYS = ["run", "map", "lanes", "job"]


@pytest.fixture
def acts():
    return []


@pytest.fixture
def members(acts):
    """A node acts, starts its children in some way, sleeps, and acts again."""

    @tool
    async def act(what: str, turn_id: str) -> None:
        acts.append((what, turn_id))

    @handler
    async def node(turn: Turn, event: Event, children: Children):
        way, seconds, below = event.data
        turn.undo("act", {"what": "undo", "turn_id": turn.id})
        await turn.call("act", {"what": "begin", "turn_id": turn.id})
        if way in ("map", "lanes"):
            await children.map(turn, "test.node", below, limit=2 if way == "lanes" else None)
        else:
            for each in below:
                await (children.run if way == "run" else children.start)(turn, "test.node", each)
        await turn.sleep(seconds)
        await turn.call("act", {"what": "end", "turn_id": turn.id})

    return act, node


def leaf(seconds):
    return "run", seconds, []


def tree(random, depth=2):
    below = [tree(random, depth - 1) for _ in range(random.randint(1, 3))] if depth else []
    return random.choice(WAYS), random.choice([0, 0.2, 2]), below


def turns_that(acts, what):
    return {turn for each, turn in acts if each == what}


@pytest.mark.parametrize("how", ["cancel", "delete"])
@pytest.mark.parametrize("seed", range(10))
async def test_a_cancel_or_a_deletion_at_any_step_ends_and_undoes_all_that_was_started(members, acts, how, seed):
    random = Random(seed)
    async with running(*members, store=distant(new_store(), 0.001)) as kernel:
        _, turn = await kernel.send("test.node", tree(random), session="s", scope="ann")
        await anyio.sleep(random.choice([0.1, 0.5, 3]) * random.random())
        if how == "cancel":
            await kernel.cancel("s", turn)
            await anyio.sleep(0.15)
        else:
            await admin.delete_session(kernel, "s")
        stopped_at = len(acts)
        await anyio.sleep(20)
        assert {what for what, _ in acts[stopped_at:]} <= ({"undo"} if how == "cancel" else set())
        assert turns_that(acts, "begin") <= turns_that(acts, "end") | turns_that(acts, "undo")
        assert await admin.backlog(kernel) == 0
        if how == "cancel":
            await admin.delete_session(kernel, "s")
        assert (await kernel.sessions(), await kernel.scan(), await admin.dead_letters(kernel)) == ([], {}, [])


@pytest.mark.parametrize("retention", [{"children": 10}, {"sessions": 10}, {"turns": 10}])
@pytest.mark.parametrize("way", ["run", "lanes"])
async def test_retention_leaves_the_way_to_a_job_that_still_runs(members, acts, retention, way):
    below = [leaf(0), ("job", 0, [leaf(100)]), leaf(0), leaf(0)]
    async with running(*members, retention=retention) as kernel:
        root = await kernel.run("test.node", (way, 0, below), session="s", through_waits=True)
        await kernel.run("test.node", leaf(0), session="s", through_waits=True)
        await anyio.sleep(40)
        stopped_at = len(acts)
        assert await kernel.cancel("s", root.turn)
        await anyio.sleep(100)
        assert [what for what, _ in acts[stopped_at:]] == ["undo"]
        if "turns" not in retention:
            assert await kernel.sessions() == ["s"] * ("children" in retention)


async def test_a_deletion_does_not_drop_undo_calls_unless_it_is_told_to(members, acts):
    async with running(*members, store=(store := new_store())) as kernel:
        await kernel.run("test.node", leaf(100), session="s")
    async with Kernel(role="client", driver=store, clock=anyio.current_time) as client:
        with pytest.raises(QuiesceError, match="has undo calls to make, and no worker is running"):
            await admin.delete_session(client, "s")
        await admin.delete_session(client, "s", undo=False)
        assert not await client.sessions()


async def test_a_map_whose_lane_never_begins_leaves_no_parent_waiting(members):
    @hookimpl
    def before_turn(turn: Turn):
        if turn.handler == "children.lane":
            raise PermissionError("no")

    async with running(*members, before_turn) as kernel:
        ending = await kernel.run("test.node", ("lanes", 0, [leaf(0)] * 3), through_waits=True)
        assert "the map stopped" in ending.error


@pytest.mark.parametrize("limit", [None, 1])
async def test_a_result_that_is_too_large_to_pass_on_is_named(limit):
    @handler
    async def large():
        return "x" * ((8 << 20) - 20)

    @handler
    async def parent(turn: Turn, children: Children):
        return [len(each) for each in await children.map(turn, "test.large", [None], limit=limit)]

    async with running(large, parent) as kernel:
        ending = await kernel.run("test.parent", through_waits=True)
        assert "it ran, and its result cannot be passed on" in ending.error if limit else ending.result
        assert "children.lane" not in [letter.handler for letter in await admin.dead_letters(kernel)]
