import asyncio

import anyio
import pytest

from quiesce import (
    Committed,
    Failed,
    Permanent,
    Waiting,
    handler,
    on,
    tool,
)
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, resume, run_until_crash, running, saving


@handler(name="test.work")
async def wait_for_go(turn, event):
    turn.log("note", "waiting")
    try:
        return await turn.wait("go", timeout=event.data)
    except TimeoutError:
        return "late"


async def test_a_parked_turn_holds_no_task_and_no_slot_but_keeps_its_place():
    @handler
    async def quick(): ...

    async with running(wait_for_go, quick, concurrency=1) as kernel:
        tasks = len(asyncio.all_tasks())
        assert (await resume(kernel)).keys == ["go"]
        await kernel.idle()
        assert len(asyncio.all_tasks()) == tasks
        assert isinstance(await kernel.run("test.quick"), Committed)
        assert isinstance(await kernel.run("test.quick", session="s"), Waiting)
        await kernel.put("go", 1)
        await kernel.idle()
        assert [(r.handler, r.result) for r in await kernel.history("s")] == [("test.work", 1), ("test.quick", None)]


async def test_a_key_that_is_set_already_does_not_park():
    async with running(wait_for_go) as kernel:
        await kernel.put("go", 1)
        assert (await resume(kernel)).result == 1


async def test_a_key_that_is_set_while_the_turn_parks_is_not_missed():
    store = new_store()
    async with running(wait_for_go, store=store) as kernel, running(store=store, role="client") as client:
        kernel.link.arm("stall before", saving('"waiting":'))
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        await client.put("go", 1)
        kernel.link.heal()
        assert (await resume(client)).result == 1


async def test_a_key_that_is_set_and_deleted_unseen_still_wakes_the_turn_next_time():
    store = new_store()
    async with running(wait_for_go, store=store) as kernel:
        await resume(kernel)
    async with running(store=store, role="client") as client:
        await client.put("go", 1)
        await client.delete("go")
    async with running(wait_for_go, store=store) as kernel:
        await kernel.idle()
        await kernel.put("go", 2)
        await kernel.idle()
        assert [record.result for record in await kernel.history("s")] == [2]


async def test_another_turns_edge_wakes_every_waiter():
    @handler
    async def answer(turn):
        turn.state.put("go", "now")

    async with running(wait_for_go, answer) as kernel:
        for session in "ab":
            await kernel.run("test.work", session=session)
        await kernel.run("test.answer")
        await kernel.idle()
        assert [(await kernel.history(session))[0].result for session in "ab"] == ["now", "now"]


async def test_a_timeout_outlasts_a_restart_and_leaves_no_waiter_behind():
    store = new_store()
    async with running(wait_for_go, store=store) as kernel:
        await kernel.run("test.work", 100, session="s", id="m")
    await anyio.sleep(60)
    async with running(wait_for_go, store=store, deadline=1) as kernel:
        assert (await kernel.run("test.work", session="s", id="m", through_waits=True)).result == "late"
        assert 100 <= (await kernel.history("s"))[0].time < 102
    assert await store.ledger.scan("state/") == []


async def test_an_answer_stands_though_its_key_changes_later():
    @handler
    async def work(turn):
        return [await turn.wait("a"), await turn.wait("b")]

    async with running(work) as kernel:
        await resume(kernel)
        await kernel.put("a", "first")
        await resume(kernel)
        await kernel.put("a", "second")
        await kernel.put("b", None)
        assert (await resume(kernel)).result == ["first", None]


async def test_a_once_tool_cannot_wait():
    @tool
    async def ask(turn):
        await turn.wait("go")

    @handler
    async def work(turn):
        await turn.call("ask")

    async with running(ask, work) as kernel:
        assert 'effect="none"' in (await resume(kernel)).error


@pytest.mark.parametrize("fault", ["crash before", "crash after", "error before", "error after"])
async def test_send_publishes_at_once_exactly_once_and_for_good(fault):
    @on("ping")
    async def hear(turn):
        turn.state.add("heard")

    @handler
    async def work(turn):
        await turn.send("ping")
        await turn.wait("heard")
        raise Permanent("no")

    store = new_store()
    await run_until_crash(hear, work, store=store, arm=(fault, saving("send(ping)")))
    async with running(hear, work, store=store) as kernel:
        await kernel.idle()
        assert (await kernel.get("heard"), (await kernel.history("s"))[0].status) == (1, "failed")


@pytest.mark.parametrize("role", ["worker", "caller"])
async def test_a_child_inherits_scope_and_context_sees_no_staged_write_and_its_commit_stands(role):
    @handler
    async def child(turn, event):
        turn.state.put("child", [turn.scope, turn.context["user"], await turn.state.get("staged"), event.depth])
        return "from the child"

    @handler
    async def work(turn):
        turn.state.put("staged", 1)
        await turn.with_context(user="ann").send("job", handler="test.child", reply_key="reply")
        raise Permanent((await turn.wait("reply"))["result"])

    async with running(child, work, role=role, concurrency=1) as kernel:
        assert (await kernel.run("test.work", scope="acme", through_waits=True)).error == "from the child"
        assert (await kernel.get("child"), await kernel.get("staged")) == (["acme", "ann", None, 1], None)


async def test_a_parent_hears_of_a_child_that_failed():
    @handler
    async def child():
        raise Permanent("no")

    @handler
    async def work(turn):
        await turn.send("job", handler="test.child", reply_key="reply")
        return (await turn.wait("reply", type=Committed | Failed)).error

    async with running(child, work) as kernel:
        assert (await kernel.run("test.work", through_waits=True)).result == "no"


async def test_every_descendant_knows_the_turn_at_the_root():
    @handler
    async def work(turn, event):
        turn.state.append("origins", turn.context.get("origin"))
        if event.depth < 2:
            await turn.send("job", handler="test.work")

    async with running(work) as kernel:
        root = {"session": "s", "turn": (await resume(kernel)).turn}
        await kernel.idle()
        assert [origin for origin in await kernel.get("origins") if origin] == [root, root]


@pytest.mark.parametrize(("optional", "ending"), [(True, Committed), (False, Failed)])
async def test_a_rerun_may_leave_out_only_an_optional_send(optional, ending):
    @on("notice")
    async def hear(turn):
        turn.state.add("heard")

    @handler
    async def work(turn):
        if not await kernel.get("skip"):  # which the journal does not hold
            await turn.send("notice", optional=optional)
        await turn.wait("a")
        await turn.wait("b")

    async with running(hear, work) as kernel:
        for key in ("a", "skip", "b"):
            await resume(kernel)
            await kernel.put(key, True)
        await kernel.idle()
        assert (type(await resume(kernel)), await kernel.get("heard")) == (ending, 1)
