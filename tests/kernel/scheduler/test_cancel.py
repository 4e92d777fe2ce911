from contextlib import suppress

import anyio
import msgspec
import pytest

from quiesce import Committed, admin, handler, tool
from tests.kernel.rig import EDGE, logged, new_store, resume, run_until_crash, running
from tests.kernel.rig import anyio_backend as anyio_backend


@tool
async def mail():
    return "sent"


@tool
async def sleep():
    await anyio.sleep(30)


@handler
async def work(turn, event):
    turn.state.put("staged", 1)
    turn.record_usage(cost=1)
    turn.log("note", await turn.call("mail"))
    try:
        await (turn.wait("go") if event.data == "parked" else turn.call("sleep"))
    finally:
        turn.log("note", "closed")


@handler
async def quick(): ...


@pytest.mark.parametrize("state", ["running", "parked", "crashed"])
async def test_a_cancel_keeps_the_log_drops_the_writes_and_the_session_moves_on(state):
    store, members = new_store(), (mail, sleep, work, quick)
    if state == "crashed":
        await run_until_crash(*members, store=store)
    async with running(*members, store=store) as kernel, running(store=store, role="client") as client:
        await client.send("test.work", state, session="s", id="m")
        await anyio.sleep(1)
        assert await client.cancel("s")
        assert (await resume(client)).cancelled
        assert isinstance(await client.run("test.quick", session="s"), Committed)
        record, _ = await kernel.history("s")
        assert (record.status, logged(record)) == ("cancelled", ["sent", "closed"])
        assert record.usage and record.time < 10
        assert (await kernel.scan(), await admin.dead_letters(kernel), await kernel.cancel("s")) == ({}, [], False)
    assert await store.ledger.scan("cancel/") == await store.ledger.scan("state/") == []


async def test_a_cancel_arrives_though_its_notice_is_lost():
    store = new_store()
    async with running(mail, sleep, work, store=store) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        async with running(store=msgspec.structs.replace(store, bus=new_store().bus), role="client") as client:
            await client.cancel("s")
            assert (await resume(client)).cancelled
        assert anyio.current_time() < 5


async def test_a_queued_turn_that_is_cancelled_never_runs():
    async with running(mail, sleep, work) as kernel:
        await kernel.send("test.work", session="s")
        assert await kernel.cancel(*await kernel.send("test.work", session="s"))
        await kernel.idle()
        first, second = await kernel.history("s")
        assert (first.status, second.status, second.usage) == ("committed", "cancelled", [])


async def test_a_turn_that_is_backing_off_is_cancelled_at_once():
    @handler
    async def work():
        raise ValueError

    async with running(work, backoff=50) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        await kernel.cancel("s")
        assert (await resume(kernel)).cancelled and anyio.current_time() < 3


async def test_a_handler_that_swallows_the_cancel_can_neither_act_nor_commit():
    sent = []

    @tool
    async def mail():
        sent.append(1)

    @handler
    async def work(turn):
        for step in (lambda: anyio.sleep(30), lambda: turn.call("mail")):
            with suppress(BaseException):
                await step()
        turn.state.put("k", 1)

    async with running(mail, work) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(1)
        await kernel.cancel("s")
        assert ((await resume(kernel)).cancelled, sent, await kernel.scan()) == (True, [], {})


@handler
async def family(turn, event):
    """Each generation starts the next, and then does as the data says."""
    mine, *rest = event.data
    if rest:
        await turn.send("job", rest, handler="test.family", session=f"{turn.session}+")
    if mine != "ends":
        await (turn.wait("never") if mine == "parks" else anyio.sleep(100))


@pytest.mark.parametrize("root", ["runs", "parks"])
async def test_a_cancel_reaches_every_descendant_even_past_one_that_has_ended(root):
    async with running(family) as kernel:
        await kernel.send("test.family", [root, "parks", "ends", "runs"], session="s")
        await anyio.sleep(1)
        await kernel.cancel("s")
        await kernel.idle()
        statuses = [record.status for session in await kernel.sessions() for record in await kernel.history(session)]
        assert statuses == ["cancelled", "cancelled", "committed", "cancelled"]
        assert anyio.current_time() < 5


async def test_a_cancel_that_races_with_the_edge_still_reaches_the_children():
    store = new_store()
    async with running(family, store=store) as kernel, running(store=store, role="client") as client:
        kernel.link.arm("stall before", EDGE)
        await client.send("test.family", ["ends", "parks"], session="s")
        await anyio.sleep(1)
        assert await client.cancel("s")
        kernel.link.heal()
        await kernel.idle()
        assert [record.status for record in await kernel.history("s+")] == ["cancelled"]


async def test_no_effect_starts_in_a_cancelled_scope_or_past_the_deadline():
    started = []

    @tool(effect="idempotent")
    async def charge():
        started.append("charge")

    @handler(deadline=1, retries=0)
    async def late(turn):
        for effect in (lambda: turn.call("charge"), lambda: turn.send("sent")):
            with anyio.CancelScope() as scope:
                scope.cancel()
                await effect()
                started.append("in a cancelled scope")
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)
        await turn.send("sent")
        started.append("past the deadline")

    async with running(charge, late) as kernel:
        assert "deadline" in (await kernel.run("test.late")).error
    assert started == []
