"""What is particular to the ledger on NATS: its limits, its purging, and faults of the server."""

import itertools
from contextlib import suppress

import anyio
import pytest

from quiesce import Committed, Config, Failed, Kernel, LedgerError, Turn, admin, handler, tool
from quiesce.drivers import Batch, Conflict, Wake
from quiesce.drivers.nats import _gate, _queue, connect
from quiesce.drivers.nats._connection import Connection, Unanswered
from quiesce.drivers.nats._stream import Stream
from tests.nats_servers import Server, bare_client, config_for
from tests.support import kernel_with, until


async def stored(config, under):
    """How many messages the ledger's stream holds under a subject."""
    namespace = config["nats"]["namespace"]
    async with bare_client(config) as client:
        info = await client.jetstream().stream_info(f"QUIESCE_{namespace}", f"_quiesce.{namespace}.ledger.{under}")
    return sum((info.state.subjects or {}).values())


async def until_stored(config, under, count):
    async def reached():
        return await stored(config, under) == count

    await until(reached)


async def test_a_turn_that_touches_no_key_is_one_publish(on_nats):
    @handler
    async def note(turn: Turn):
        turn.log("note", turn.number)

    namespace = on_nats["nats"]["namespace"]
    async with kernel_with(note, config=on_nats) as kernel, bare_client(on_nats) as client:
        writes = await client.subscribe(f"_quiesce.{namespace}.ledger.log.session.>")
        await client.flush()
        for _ in range(3):
            await kernel.run("test.note", session="s")
        for _ in range(3):
            assert "Nats-Batch-Id" not in (await writes.next_msg(20)).headers
        assert await stored(on_nats, "log.session.>") == 3


async def test_values_and_turns_past_the_payload_limit(on_nats):
    large = "é" * 1_500_000

    @tool
    async def echo(text: str) -> str:
        return text

    @handler
    async def keep(turn: Turn):
        turn.state.put("large", await turn.call("echo", {"text": turn.event.data}))
        return await turn.state.get("large")

    async with kernel_with(echo, keep, config=on_nats) as kernel:
        for text in (large, large + "!", "small"):
            assert (await kernel.run("test.keep", text, session="s")).result == text
            assert await kernel.scan() == {"large": text}
        assert [record.result for record in await kernel.history("s")] == [large, large + "!", "small"]
        assert await stored(on_nats, "key.state.>") == 1


async def test_a_turn_that_reads_and_writes_more_keys_than_a_batch_holds(on_nats):
    @handler
    async def double(turn: Turn):
        for number in range(1100):
            turn.state.put(f"n/{number}", 2 * await turn.state.get(f"n/{number}", number))
        turn.emit("doubled")

    async with kernel_with(double, config=on_nats) as kernel:
        for _ in range(2):
            assert isinstance(await kernel.run("test.double", session="s"), Committed)
        assert await kernel.scan("n") == {f"n/{number}": 4 * number for number in range(1100)}
        assert await stored(on_nats, "gate.>") == 0


async def test_a_small_scan_does_not_walk_the_stream_and_misses_no_key_that_is_being_rewritten(on_nats, monkeypatch):
    keys = [f"k/{number}" for number in range(10)]

    async def rewrite(key):
        while True:
            await writer.ledger.commit(Batch(puts={key: b"2"}))

    async with connect(Config(on_nats)) as reader, connect(Config(on_nats)) as writer:
        await writer.ledger.commit(Batch(puts=dict.fromkeys(keys, b"1")))
        monkeypatch.setattr(reader.ledger._stream, "read", None)
        assert await reader.ledger.scan("none/") == []
        async with anyio.create_task_group() as tasks:
            for key in keys[::3]:
                tasks.start_soon(rewrite, key)
            for _ in range(100):
                assert [key for key, _ in await reader.ledger.scan("k/")] == keys
            tasks.cancel_scope.cancel()


async def test_a_scan_of_more_bytes_than_a_page_holds(on_nats):
    values = {f"k/{number}": bytes([number]) * 500_000 for number in range(10)}
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(puts=values))
        assert {key: stored.value for key, stored in await driver.ledger.scan("k/")} == values


def large_batch(**guards):
    return Batch(puts={f"k/{number}": b"1" for number in range(1200)}, appends=[("log", b"1"), ("out", b"1")], **guards)


@pytest.mark.parametrize("guard", ["expect_keys", "expect_logs"])
async def test_one_stale_guard_stops_a_commit_of_many_batches(on_nats, guard):
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(puts={"x": b"0"}, appends=[("x", b"0")]))
        with pytest.raises(Conflict):
            await driver.ledger.commit(large_batch(**{guard: {"x": 0}}))
        assert (await driver.ledger.scan("k/"), await driver.ledger.logs("")) == ([], ["x"])


@pytest.mark.parametrize(("writes_before_dying", "lands"), [(1, False), (4, False), (5, True), (6, True), (9, True)])
async def test_a_commit_of_many_batches_is_all_or_nothing_if_its_writer_dies(
    on_nats, monkeypatch, writes_before_dying, lands
):
    monkeypatch.setattr(_gate, "_STALLED", 0.1)
    write, count = Stream.write, itertools.count(1)

    async def write_then_die(self, messages):
        last = await write(self, messages)
        if next(count) == writes_before_dying:
            raise SystemExit
        return last

    async with connect(Config(on_nats)) as dying, connect(Config(on_nats)) as survivor:
        monkeypatch.setattr(Stream, "write", write_then_die)
        with pytest.raises(SystemExit):
            await dying.ledger.commit(large_batch(expect_logs={"log": 0}))
        await survivor.ledger.commit(Batch(puts={"other": b"1"}))
        counts = [len(await survivor.ledger.scan("k/")), *[len(await survivor.ledger.read(n)) for n in ("log", "out")]]
        assert counts == ([1200, 1, 1] if lands else [0, 0, 0])


async def test_too_many_records_for_one_guarded_log_are_refused_whole(on_nats):
    async with connect(Config(on_nats)) as driver:
        with pytest.raises(LedgerError, match="fewer than 1,000 records"):
            await driver.ledger.commit(Batch(expect_logs={"log": 0}, appends=[("log", b"1")] * 1000))
        assert await driver.ledger.logs("") == []


async def test_small_commits_lose_no_update_to_a_large_one(on_nats):
    async def increment(ledger, times, make):
        for _ in range(times):
            while True:
                counter = await ledger.get("n")
                batch = make(expect_keys={"n": counter.version})
                batch.puts["n"] = b"%d" % (int(counter.value or 0) + 1)
                with suppress(Conflict):
                    await ledger.commit(batch)
                    break

    async def append(ledger):
        for _ in range(20):
            await ledger.commit(Batch(appends=[("a", b"1"), ("b", b"1")]))  # it has no guard, so it may not conflict

    async with connect(Config(on_nats)) as one, connect(Config(on_nats)) as other:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(increment, one.ledger, 2, large_batch)
            tasks.start_soon(increment, other.ledger, 20, Batch)
            tasks.start_soon(append, other.ledger)
        assert ((await one.ledger.get("n")).value, len(await one.ledger.read("a"))) == (b"22", 20)


async def test_a_commit_whose_answer_is_lost_is_not_repeated(on_nats, monkeypatch):
    effects, request, landed = [], Connection.request, []

    async def lose_each_first_answer(self, subject, data, *args, **options):
        answers = await request(self, subject, data, *args, **options)
        if ".log.session." in subject and data not in landed:
            landed.append(data)
            raise Unanswered("lost")
        return answers

    @tool
    async def charge() -> None:
        effects.append(1)

    @handler
    async def pay(turn: Turn):
        await turn.call("charge")
        turn.state.add("paid")

    monkeypatch.setattr(Connection, "request", lose_each_first_answer)
    async with kernel_with(charge, pay, config=on_nats) as kernel:
        for _ in range(2):
            await kernel.run("test.pay", session="s")
        await kernel.idle()
        assert (effects, await kernel.get("paid"), len(await kernel.history("s"))) == ([1, 1], 2, 2)
    assert len(landed) == 6


async def test_handled_inbox_entries_finished_journals_and_wakes_are_purged(on_nats):
    @tool
    async def act() -> None: ...

    @handler
    async def work(turn: Turn):
        await turn.state.get("read"), await turn.state.get("too"), await turn.call("act"), await turn.call("act")

    async with kernel_with(act, work, config=on_nats) as kernel:
        for _ in range(3):
            await kernel.run("test.work", session="s")
        for under, count in [("log.inbox.>", 0), ("log.session.>", 3), ("queue.*.wake", 0), ("guard", 0)]:
            await until_stored(on_nats, under, count)


async def test_the_server_holds_a_distant_wake_and_a_later_release_clears_it(on_nats, monkeypatch):
    monkeypatch.setattr(_queue, "_DISTANT", 0.1)
    async with connect(Config(on_nats)) as first:
        await first.ledger.release(await first.ledger.claim("soon", 60), Wake("h", 1, idle=True))
        await first.ledger.release(await first.ledger.claim("never", 60), Wake("h", 1e18, idle=True))
    async with connect(Config(on_nats)) as second:
        assert [lease.session for lease in await until(lambda: second.ledger.take(["h"], 5, 60))] == ["soon"]
        assert await stored(on_nats, "queue.never.timer.at") == 1
        await second.ledger.release(await second.ledger.claim("never", 60))
        await until_stored(on_nats, "queue.never.timer.at", 0)


async def test_a_session_is_taken_again_after_the_stream_has_dropped_its_release(on_nats):
    namespace = on_nats["nats"]["namespace"]
    async with connect(Config(on_nats)) as driver, bare_client(on_nats) as client:
        await driver.ledger.release(await driver.ledger.claim("s", 60))
        await client.jetstream().purge_stream(f"QUIESCE_{namespace}")
        await driver.ledger.commit(Batch(wakes=[("s", "h")]))
        assert [lease.session for lease in await driver.ledger.take(["h"], 1, 60)] == ["s"]


async def test_a_slow_turn_is_not_redelivered(on_nats):
    starts, finish = [], anyio.Event()

    @handler
    async def slow():
        starts.append(1)
        await finish.wait()

    async def renewed_for_three_leases():
        return sum([len((await renewals.next_msg(20)).data) > 0 for _ in range(13)])

    options = {"config": on_nats, "worker": {"lease": 1.5}}
    async with kernel_with(slow, **options) as one, kernel_with(slow, **options), bare_client(on_nats) as client:
        renewals = await client.subscribe(f"_quiesce.{on_nats['nats']['namespace']}.ledger.queue.s.lease")
        await one.send("test.slow", session="s")
        await renewed_for_three_leases()
        assert await stored(on_nats, "queue.s.lease") == 1
        finish.set()
        await one.idle()
    assert starts == [1]


async def test_a_worker_takes_only_what_it_can_start_and_whose_handler_it_has(on_nats):
    started, finish = [], anyio.Event()

    def worker(name):
        @handler(name="job")
        async def job(turn: Turn):
            started.append((name, turn.session))
            await finish.wait()

        return kernel_with(job, config=on_nats, worker={"concurrency": 1})

    async with kernel_with(config=on_nats) as bystander:
        for number in range(8):
            await bystander.send("job", session=f"s{number}")
        await bystander.idle()
        async with worker("a") as first, worker("b"):
            await until(lambda: len(started) == 2)
            assert sorted(name for name, _ in started) == ["a", "b"]
            finish.set()
            await first.idle()
    assert sorted(session for _, session in started) == [f"s{number}" for number in range(8)]


async def test_a_poison_message_becomes_a_dead_letter_and_the_next_is_handled(on_nats):
    tries = []

    @handler(retries=2)
    async def divide(turn: Turn):
        tries.append(turn.event.data)
        return 1 / turn.event.data

    async with kernel_with(divide, config=on_nats) as kernel:
        await kernel.send("test.divide", 0, session="s")
        assert (await kernel.run("test.divide", 4, session="s")).result == 0.25
        assert (tries, [dead.event.data for dead in await admin.dead_letters(kernel)]) == ([0, 0, 0, 4], [0])


async def test_work_resumes_by_itself_after_the_server_is_killed_in_mid_turn(tmp_path):
    inside, go_on, effects = anyio.Event(), anyio.Event(), []

    @tool
    async def act() -> None:
        effects.append(1)
        inside.set()
        await go_on.wait()

    @handler
    async def work(turn: Turn):
        await turn.call("act")
        turn.state.add("done")

    with Server(tmp_path) as server:
        async with kernel_with(act, work, config=config_for(server)) as kernel:
            await kernel.send("test.work", session="s")
            await inside.wait()
            server.kill()
            go_on.set()
            await anyio.to_thread.run_sync(server.start)
            await until(lambda: kernel.get("done"))
            assert not isinstance(await kernel.run("test.work", session="s"), Failed)
            assert (await kernel.get("done"), effects) == (2, [1, 1])


async def test_an_outage_past_the_timeout_is_an_error_and_stores_nothing_later(tmp_path):
    with Server(tmp_path) as server:
        async with Kernel(config_for(server, timeout=2), role="client") as kernel:
            server.kill()
            with pytest.raises(LedgerError, match=f"127.0.0.1:{server.port}"):
                await kernel.put("k", 1)
            await anyio.to_thread.run_sync(server.start)
            assert await kernel.get("k") is None


async def test_a_connection_that_the_client_gives_up_on_is_opened_again_with_its_subscriptions(on_nats):
    heard = []

    def hears_the_peer():
        peer.bus.publish("topic", b"1")
        return heard

    async with connect(Config(on_nats)) as driver, connect(Config(on_nats)) as peer:
        await peer.ledger.commit(Batch(puts={"k": b"1"}))
        async with driver.bus.subscribe("topic", heard.append):
            await driver.bus._connection._client.close()  # as it does itself on most errors that a server sends
            assert (await driver.ledger.get("k")).value == b"1"
            await until(hears_the_peer)


async def test_the_longest_names_fit_in_a_subject(on_nats):
    @handler(name="😀" * 512)
    async def put(turn: Turn):
        turn.state.put(turn.event.data, 1)

    keys = ["😀" * 512, "/" * 511 + "x", "a/" * 255 + "b"]
    async with kernel_with(put, config=on_nats) as kernel:
        for key in keys:
            assert isinstance(await kernel.run("😀" * 512, key, session=key), Committed)
        assert list(await kernel.scan()) == await kernel.sessions() == sorted(keys)
        assert list(await kernel.scan("a/" * 100)) == [keys[2]]


@pytest.mark.parametrize("size", [300_000, 1_500_000], ids=["whole", "in parts"])
async def test_a_page_of_a_log_ends_once_it_has_its_bytes(on_nats, size):
    values, pages, after = [b"%d" % number * size for number in range(7)], [], 0
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(appends=[("log", value) for value in values]))
        while page := await driver.ledger.read_page("log", after, 200, 2 * size + 1):
            pages.append([record.value for record in page])
            after = page[-1].position
    assert pages == [values[:3], values[3:6], values[6:]]
