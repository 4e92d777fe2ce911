"""Writes that share a batch, and what an idle or a busy worker asks of the server."""

import asyncio
from collections import Counter

import anyio
import pytest

from quiesce import Committed, Config, Failed, Kernel, Turn, Waiting, handler, on
from quiesce.drivers import Batch, Conflict, Span
from quiesce.drivers.nats import connect
from quiesce.drivers.nats._connection import Connection, Unanswered
from quiesce.drivers.nats._stream import Stream
from tests.nats_servers import bare_client
from tests.support import kernel_with, until


@pytest.fixture
def batches(monkeypatch):
    """The messages of each write to a stream."""
    written, write = [], Stream.write

    async def note(self, messages):
        written.append(messages)
        return await write(self, messages)

    monkeypatch.setattr(Stream, "write", note)
    return written


@pytest.fixture
def requests(monkeypatch):
    asked, request = [], Connection.request

    async def note(self, subject, data, *args, **options):
        asked.append(subject + data[:200].decode(errors="replace"))
        return await request(self, subject, data, *args, **options)

    monkeypatch.setattr(Connection, "request", note)
    return asked


def edge(name, **guards):
    return Batch(
        {name: 0, **guards}, {name: 0}, {name: b"1", "shared": name.encode()}, [(name, b"1"), ("out", name.encode())]
    )


async def test_commits_that_are_ready_share_a_batch_and_each_learns_its_own_positions(on_nats, batches):
    names = [f"s{number}" for number in range(40)]
    async with connect(Config(on_nats)) as driver:
        positions = await asyncio.gather(*(driver.ledger.commit(edge(name)) for name in names))
        assert len(batches) == 1
        out = {record.value.decode(): record.position for record in await driver.ledger.read("out")}
        assert positions == [{name: (await driver.ledger.last(name)).position, "out": out[name]} for name in names]
        assert (await driver.ledger.get("shared")).value == b"s39"


async def test_one_conflict_fails_none_of_the_others(on_nats, batches):
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(puts={"moved": b"1"}))
        commits = [edge(f"s{number}", **({"moved": 0} if number % 10 == 3 else {})) for number in range(30)]
        outcomes = await asyncio.gather(*map(driver.ledger.commit, commits), return_exceptions=True)
        assert [at for at, outcome in enumerate(outcomes) if isinstance(outcome, Conflict)] == [3, 13, 23]
        assert (len(await driver.ledger.read("out")), len(batches)) == (27, 3)


async def test_of_two_in_one_process_that_guard_what_the_other_writes_one_lands(on_nats):
    async with connect(Config(on_nats)) as driver:
        commits = [Batch({"a": 0}, puts={"b": b"1"}), Batch({"b": 0}, puts={"a": b"1"})]
        outcomes = await asyncio.gather(*map(driver.ledger.commit, commits), return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [dict, Conflict]


@handler(name="count")
async def count(turn: Turn):
    turn.state.add("total")
    turn.state.append("order", turn.id)
    turn.state.put(turn.session, await turn.state.get(turn.session, 0) + 1)
    turn.emit("counted")


async def send_all(config, sessions, each, name="count"):
    async with Kernel(config, role="client") as client:
        sends = (client.send(name, session=f"s{number % sessions}") for number in range(sessions * each))
        return [turn for _, turn in await asyncio.gather(*sends)]


@pytest.mark.parametrize("workers", [1, 2])
async def test_adds_are_folded_and_none_is_lost(on_nats, batches, workers):
    turns = await send_all(on_nats, 32, 4)
    async with kernel_with(count, config=on_nats) as kernel, kernel_with(*[count][: workers - 1], config=on_nats):
        await kernel.idle()
        assert (await kernel.get("total"), sorted(await kernel.get("order"))) == (128, sorted(turns))
    assert sum(message.subject.endswith(".total") for batch in batches for message in batch) < 64


async def test_a_lost_answer_is_settled_for_each_turn_in_the_batch(on_nats, monkeypatch):
    write, lost = Stream.write, []

    async def lose_some(self, messages):
        last = await write(self, messages)
        if len(lost) < 3 and sum(".log.session." in message.subject for message in messages) > 1:
            lost.append(last)
            raise Unanswered("lost")
        return last

    await send_all(on_nats, 16, 4)
    monkeypatch.setattr(Stream, "write", lose_some)
    async with kernel_with(count, config=on_nats) as kernel:
        await kernel.idle()
        assert (await kernel.get("total"), await kernel.get("s0"), len(lost)) == (64, 4, 3)


async def test_a_folded_write_wakes_its_waiters_and_a_bad_one_fails_alone(on_nats):
    @handler(name="wait")
    async def wait(turn: Turn):
        return await turn.wait("total")

    @handler(name="add")
    async def add(turn: Turn):
        turn.state.add(turn.event.data)

    async with kernel_with(wait, add, config=on_nats) as kernel:
        await kernel.put("text", "not a number")
        assert isinstance(await kernel.run("wait", session="w"), Waiting)
        bad, good = await asyncio.gather(kernel.run("add", "text"), kernel.run("add", "total"))
        assert (type(bad), type(good)) == (Failed, Committed) and "needs to be a number" in bad.error
        assert (await until(lambda: kernel.history("w")))[0].result == 1


async def test_a_queued_turn_uses_what_the_last_one_wrote_and_still_sees_a_cancel(on_nats, requests):
    turns = await send_all(on_nats, 1, 20)
    async with Kernel(on_nats, role="client") as client:
        assert await client.cancel("s0", turns[10])
    requests.clear()
    async with kernel_with(count, config=on_nats) as kernel:
        await kernel.idle()
        reads = Counter(
            kind
            for asked in requests
            for kind in ("key.state.s0", "key.cancel")
            if f".{kind}" in asked and "GET" in asked
        )
        assert [turn.status == "cancelled" for turn in await kernel.history("s0")] == [at == 10 for at in range(20)]
        assert await kernel.get("s0") == 19
    assert max(reads.values()) < 10


async def test_an_idle_worker_is_told_of_work_that_nobody_gave_notice_of(on_nats, monkeypatch, requests):
    monkeypatch.setattr("quiesce.drivers.nats._ledger._LONGEST_QUIET", 60)
    heard = []

    @on("orders.*")
    async def take(turn: Turn):
        heard.append(turn.event.data)

    async with (
        connect(Config(on_nats)) as driver,
        connect(Config(on_nats)) as mute,
        bare_client(on_nats) as client,
        kernel_with(take, config=on_nats, driver=driver) as kernel,
    ):
        await until(lambda: driver.quiet_for() > 10 and driver.outside.gives_notice)
        mute.bus.publish = lambda *_: None
        async with Kernel(on_nats, role="client", driver=mute) as sender:
            with anyio.fail_after(8):  # well short of the worker's next look
                for said, sending in enumerate([sender.send("test.take", 1), sender.emit("orders.a", 2)], 1):
                    await sending
                    await until(lambda said=said: len(heard) == said)
                await client.publish(f"{on_nats['nats']['namespace']}.orders.b", b"3")
                await until(lambda: heard == [1, 2, 3])
        await kernel.idle()


async def test_a_page_of_keys_does_not_list_them_all_again(on_nats, requests):
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(puts={f"k/{number:03}": b"1" for number in range(300)}))
        await driver.ledger.scan_page(Span("k/", limit=1))
        await driver.ledger.commit(Batch(puts={"k/000": None, "k/0000": b"1"}))
        requests.clear()
        assert [key for key, _ in await driver.ledger.scan_page(Span("k/", limit=2))] == ["k/0000", "k/001"]
    assert len(requests) < 8 and not any("STREAM.INFO" in asked for asked in requests)


async def test_values_in_parts_read_back(on_nats):
    values = [b"%d" % number * (2_500_000 if number % 3 else 10) for number in range(6)]
    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(appends=[("log", value) for value in values]))
        for limit in (1, 2, 9):
            assert [record.value for record in await driver.ledger.read_back("log", None, limit)] == values[::-1][
                :limit
            ]
