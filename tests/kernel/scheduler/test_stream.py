import asyncio
import threading
from collections import Counter

import anyio
import msgspec
import pytest

from quiesce import Committed, Failed, LedgerError, Output, Permanent, Waiting, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store, running


@handler
async def work(turn):
    turn.output("text", await turn.state.get("word", "old"))
    turn.state.add("runs")
    await anyio.sleep(2)
    return "done"


def brief(updates):
    return [getattr(update, "attempt", None) or getattr(update, "data", None) or type(update) for update in updates]


@pytest.mark.parametrize("role", ["worker", "client"])
async def test_output_comes_at_once_and_a_restarted_attempt_is_marked(role):
    store, updates = new_store(), []
    async with (
        running(work, store=store),
        running(work, store=store, role=role) as kernel,
        kernel.stream("test.work") as stream,
    ):
        async for update in stream:
            updates.append(update)
            if isinstance(update, Output):
                await kernel.put("word", "new")
    assert brief(updates) == [1, "old", 2, "new", Committed]


async def test_a_stream_follows_its_turn_to_another_worker():
    store = new_store()
    async with running(store=store, role="client") as client, client.stream("test.work") as stream:
        async with running(work, store=store) as doomed:
            await anyio.sleep(1)
            doomed.link.crash()
            await anyio.sleep_forever()
        async with running(work, store=store):
            assert brief([update async for update in stream]) == [1, "old", 2, "old", Committed]


async def test_a_stream_shows_only_its_own_turn():
    async with running(work) as kernel:
        await kernel.send("test.work", session="s")
        async with kernel.stream("test.work", session="s") as stream:
            assert [update.turn async for update in stream] == [stream.turn] * 3


async def test_the_ending_arrives_though_every_notice_is_lost():
    store = new_store()
    deaf = msgspec.structs.replace(store, bus=new_store().bus)
    async with running(work, store=store), running(store=deaf, role="client") as client:
        assert (await client.run("test.work")).result == "done"


async def test_leaving_a_stream_does_not_cancel_and_a_repeated_id_follows_the_first_turn():
    async with running(work) as kernel:
        async with kernel.stream("test.work", id="x") as stream:
            await anext(stream)
        during, after = await kernel.run("test.work", id="x"), await kernel.run("test.work", id="x")
        assert during == after == Committed(stream.turn, stream.session, "done", [])
        assert await kernel.get("runs") == 1


async def test_an_id_is_repeated_only_within_its_scope_and_session():
    async with running(work) as kernel:
        for where in ({"scope": "a"}, {"scope": "b"}, {"session": "s"}, {"session": "t"}):
            await kernel.run("test.work", id="x", **where)
        assert await kernel.get("runs") == 4


@pytest.mark.parametrize(("through_waits", "ending"), [(False, [Waiting]), (True, [2, Failed])])
async def test_a_stream_ends_at_a_wait_unless_told_to_go_through(through_waits, ending):
    @handler
    async def work(turn):
        try:
            await turn.wait("never", timeout=5)
        except TimeoutError:
            raise Permanent("no answer") from None

    async with running(work) as kernel, kernel.stream("test.work", through_waits=through_waits) as stream:
        assert brief([update async for update in stream]) == [1, *ending]


def test_a_plain_tool_shows_output_from_its_thread():
    seen = threading.Event()

    @tool
    def blocking(turn):
        turn.output("text", "hello")
        return seen.wait(60)

    @handler
    async def work(turn):
        return await turn.call("blocking")

    async def main():
        async with running(blocking, work) as kernel, kernel.stream("test.work") as stream:
            async for update in stream:
                if isinstance(update, Output):
                    seen.set()
        assert update.result is True

    asyncio.run(main(), debug=True)  # which refuses calls from the wrong thread


async def test_a_restart_is_marked_though_the_ledger_lost_count():
    store = new_store()
    get, failures = store.ledger.get, [LedgerError("down")]

    async def flaky_get(key):
        if key == "state/runs" and failures:
            raise failures.pop()
        return await get(key)

    store.ledger.get = flaky_get
    async with running(work, store=store) as kernel, kernel.stream("test.work") as stream:
        assert brief([update async for update in stream]) == [1, "old", 2, "old", Committed]


async def test_a_stream_says_what_its_session_is_parked_on_now():
    @handler
    async def work(turn):
        await turn.wait("go")

    async with running(work) as kernel, kernel.stream("test.work", through_waits=True) as stream:
        assert await stream.waiting_for() == []
        ending = asyncio.create_task(stream.ending())
        await kernel.idle()
        assert await stream.waiting_for() == ["go"]
        await kernel.put("go", 1)
        assert (await stream.waiting_for(), type(await ending), await stream.waiting_for()) == ([], Committed, [])


async def test_output_flows_again_after_a_wait_for_the_ending_is_given_up():
    @handler
    async def slow(turn):
        await anyio.sleep(2)
        turn.output("text", "late")

    async with running(slow) as kernel, kernel.stream("test.slow") as stream:
        with anyio.move_on_after(1):
            await stream.ending()
        assert brief([update async for update in stream]) == ["late", Committed]


@handler
async def talk(turn):
    for number in range(10):
        turn.output("text", f"w{number}")
        await anyio.sleep(1)


WORDS = [f"w{number}" for number in range(10)]


@pytest.mark.parametrize("way", ["id", "follow"])
async def test_a_follower_that_comes_back_gets_the_attempt_from_its_start_and_nothing_is_stored(way):
    store, watched = distant(new_store(), 0), []
    async with (
        running(talk, store=store),
        running(store=store, role="client") as client,
        client.watch("s", watched.append),
        client.stream("test.talk", session="s", id="m") as first,
    ):
        await anyio.sleep(5.5)
        again = client.stream("test.talk", session="s", id="m") if way == "id" else client.follow("s", first.turn)
        async with again as stream:
            assert brief([update async for update in stream]) == [1, *WORDS, Committed]
        assert brief([update async for update in first]) == [1, *WORDS, Committed]
    assert brief(watched) == [1, *WORDS, Committed]
    assert store.services[Counter]["session commit"] == 1


@pytest.mark.parametrize("lost", [b'"started"', b'"w0"', b'"w4"'])
async def test_a_lost_notice_leaves_no_gap(lost):
    store = new_store()
    publish = store.bus.publish
    store.bus.publish = lambda topic, data: (lost in data and b'"recap"' not in data) or publish(topic, data)
    async with running(talk, store=store) as kernel, kernel.stream("test.talk") as stream:
        assert brief([update async for update in stream]) == [1, *WORDS, Committed]


async def test_a_worker_that_has_lost_its_session_is_not_heard():
    store, heard = new_store(), []
    async with running(store=store, role="client") as client, client.stream("test.talk", session="s") as stream:
        async with store.bus.subscribe("live/s", heard.append), running(talk, store=store) as doomed:
            await anyio.sleep(1.5)
            doomed.link.crash()
            await anyio.sleep_forever()
        updates = []
        async with running(talk, store=store):
            async for update in stream:
                updates.append(update)
                for late in heard if brief(updates)[-2:] == [2, "w0"] else ():
                    store.bus.publish("live/s", late)
    assert brief(updates) == [1, "w0", "w1", 2, *WORDS, Committed]
