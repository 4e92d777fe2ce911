"""A session holds only its own scope's messages, and those who send to one always get an ending."""

import anyio
import pytest

from quiesce import Committed, Event, Failed, Kernel, Turn, admin, handler, on, tool
from quiesce.drivers import Batch, Driver
from quiesce.drivers.memory import MemoryBus
from tests.kernel.rig import INSTALLED, distant, new_store, running
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.support import plugin


@on("mail", session="s", scope="{data.scope}", reply="answered")
async def work(turn: Turn, event: Event):
    if event.data == "wait":
        await turn.wait("approvals/secret-key")


async def stored(store):
    logs = [record.value for log in await store.ledger.logs("") for record in await store.ledger.read(log)]
    return b"".join([*logs, *(each.value for _, each in await store.ledger.scan(""))])


@pytest.mark.parametrize("first", ["done", "wait"])
async def test_a_message_of_another_scope_fails_at_once_and_leaves_the_session_as_it_was(first):
    async with running(work, store=(store := new_store())) as kernel:
        await kernel.run("test.work", first, session="s", scope="a")
        before = await admin.session_status(kernel, "s"), await kernel.history("s")
        for _ in range(2):
            async with kernel.stream("test.work", "private", session="s", scope="b", id="m") as stream:
                assert await stream.waiting_for() == []
                assert 'does not belong to the scope "b"' in (await stream.ending()).error
        assert (await admin.session_status(kernel, "s"), await kernel.history("s")) == before
        assert len(await admin.dead_letters(kernel)) == 1
        await admin.erase(kernel, "b")
        assert b"private" not in await stored(store)


async def test_an_event_routed_to_another_scopes_session_is_a_dead_letter_and_is_answered():
    async with running(work, store=(store := new_store())) as kernel:
        await kernel.ask("mail", {"scope": "a"})
        assert isinstance(await kernel.ask("mail", {"scope": "b", "text": "private"}), Failed)
        assert (await admin.session_status(kernel, "s")).state == "committed"
        assert isinstance(await kernel.ask("mail", {"scope": "a"}), Committed)
        assert [(turn.number, turn.status) for turn in await kernel.history("s")] == [
            (1, "committed"),
            (2, "committed"),
        ]
        await admin.erase(kernel, "b")
        assert b"private" not in await stored(store)


async def test_erasure_takes_a_scopes_messages_out_of_other_sessions():
    store = new_store()
    failed = (
        b'{"type":"edge","head":[0,2,"a"],"turn":{"id":"t","number":2,"handler":"test.work","status":"failed","time":0,'
        b'"event":{"subject":"message","data":"private","scope":"b"},"scope":"a",'
        b'"error":"session \\"old\\" does not belong to the scope \\"b\\""}}'
    )
    await store.ledger.commit(Batch(appends=[("session/old", failed)]))
    async with running(work, store=store) as kernel:
        for shown in map(str, (await kernel.history("old"), await admin.glance(kernel, ["old"]))):
            assert "refused" in shown and "private" not in shown and '"b"' not in shown
        await kernel.run("test.work", "wait", session="s", scope="a")
        await kernel.emit("mail", {"scope": "b", "text": "private"})
        await kernel.idle()
        assert (await admin.erase(kernel, "b")).kept_sessions == []
        assert b"private" not in await stored(store)
        await kernel.run("test.work", session="old", scope="a")
        assert [turn.number for turn in await kernel.history("old")] == [3]


@pytest.mark.parametrize("used_since", [False, True])
async def test_a_repeated_id_of_a_deleted_session_ends_and_does_not_run_again(used_since):
    async with running(work) as kernel:
        await kernel.run("test.work", session="s", id="m")
        await admin.delete_session(kernel, "s")
        if used_since:
            await kernel.run("test.work", "wait", session="s")
        with anyio.fail_after(1):
            assert (await kernel.run("test.work", session="s", id="m")).error == "the session was deleted"
        assert await kernel.history("s") == []


async def test_a_stream_that_misses_the_notice_of_a_deletion_still_ends():
    store = new_store()
    async with (
        running(work, store=store) as kernel,
        running(store=Driver(store.ledger, MemoryBus()), role="client") as deaf,
        deaf.stream("test.work", "wait", session="s", through_waits=True) as stream,
    ):
        await anyio.sleep(1)
        await admin.delete_session(kernel, "s")
        assert (await stream.ending()).cancelled


@pytest.mark.parametrize("delay", ["a retry", "a time-out"])
async def test_a_clock_that_is_set_back_puts_nothing_off_for_long(delay):
    offset, runs = [10_000], []

    @handler
    async def slow(turn: Turn):
        runs.append(None)
        if delay == "a retry":
            assert len(runs) > 1
        else:
            with pytest.raises(TimeoutError):
                await turn.wait("never", timeout=0.5)

    options = {"driver": new_store(), "clock": lambda: anyio.current_time() + offset[0]}
    async with (
        Kernel({"disabled": INSTALLED}, plugins=[plugin(slow)], **options) as kernel,
        kernel.stream("test.slow", through_waits=True) as stream,
    ):
        await anyio.sleep(0.1)
        offset[0] -= 3600
        with anyio.fail_after(3):
            assert isinstance(await stream.ending(), Committed)


@pytest.mark.parametrize("by", ["its worker", "a client"])
@pytest.mark.parametrize("stop", [Kernel.cancel, admin.delete_session])
async def test_a_turn_that_saves_without_pause_can_be_stopped(stop, by):
    @tool(effect="idempotent")
    async def step(): ...

    @handler
    async def busy(turn: Turn):
        for _ in range(500):
            await turn.call("step")

    store = distant(new_store(), 0.02)
    async with (
        running(busy, step, store=store) as kernel,
        running(store=store, role="client") as client,
        kernel.stream("test.busy", session="s") as stream,
    ):
        await anyio.sleep(1)
        with anyio.fail_after(3):
            await stop(kernel if by == "its worker" else client, "s")
            assert (await stream.ending()).cancelled


async def test_erasure_takes_a_message_that_follows_a_refused_one():
    async with running(work, store=(store := new_store())) as kernel:
        await kernel.ask("mail", {"scope": "a"})
        await kernel.ask("mail", {"scope": "c"})
    stray = b'{"id":"t","event":{"subject":"mail","data":"private"},"handler":"test.work","scope":"b"}'
    await store.ledger.commit(Batch(appends=[("inbox/s", stray)]))
    async with running(store=store, role="client") as client:
        await admin.erase(client, "b")
        assert b"private" not in await stored(store)


async def test_cancelling_a_queued_turn_leaves_the_version_that_the_turn_ahead_relies_on():
    async with running(work) as kernel:
        await kernel.run("test.work", "wait", session="s")
        before = await admin.session_status(kernel, "s")
        assert await kernel.cancel(*await kernel.send("test.work", session="s"))
        assert await admin.session_status(kernel, "s") == before
        await kernel.put("approvals/secret-key", 1)
        await kernel.idle()
        assert [turn.status for turn in await kernel.history("s")] == ["committed", "cancelled"]


@pytest.mark.parametrize("role", ["worker", "client"])
async def test_following_a_turn_whose_handler_no_worker_has_says_so_once(role, caplog):
    async with running(work, store=(store := new_store())), running(store=store, role=role) as kernel:
        await kernel.run("test.work", "wait", session="held")
        for name, session in [("test.wrok", "s"), ("test.work", "held")]:
            with anyio.move_on_after(20):
                await kernel.run(name, session=session, through_waits=True)
    assert caplog.messages == ['session "s" waits for a worker with the handler "test.wrok". Did you mean "test.work"?']


@pytest.mark.parametrize("routing_takes", [0.05, 1])
async def test_an_erasure_reaches_an_event_that_is_being_routed(routing_takes):
    store = new_store()
    async with running(work, store=store) as worker, running(store=store, role="client") as client:
        worker.link.lag = routing_takes
        await client.emit("mail", {"scope": "a", "text": "private"})
        await anyio.sleep(0.01)
        client.link.lag = 0.1
        await admin.erase(client, "a")
        await anyio.sleep(30)
        assert b"private" not in await stored(store)
