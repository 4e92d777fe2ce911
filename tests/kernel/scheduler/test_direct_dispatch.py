"""A worker's own commit leases the sessions that it wakes."""

import asyncio
import contextvars
import threading

import anyio
import pytest

from quiesce import Committed, Config, Kernel, handler, hookimpl, tool
from quiesce.drivers import Driver, sqlite
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce.drivers.sqlite import _database
from tests.support import kernel_with, plugin, until

pytestmark = pytest.mark.anyio


class Watched(MemoryLedger):
    def __init__(self):
        super().__init__()
        self.taken = []
        self.batches = []

    async def commit(self, batch):
        self.batches.append(batch)
        return await super().commit(batch)

    async def take(self, handlers, limit, ttl):
        leases = await super().take(handlers, limit, ttl)
        self.taken += [lease.session for lease in leases]
        return leases


@handler
async def echo(event):
    return event.data


async def test_a_message_for_the_senders_own_handler_needs_no_take():
    ledger = Watched()
    async with kernel_with(echo, driver=Driver(ledger, MemoryBus())) as kernel:
        assert (await kernel.run("test.echo", 1)).result == 1
    assert ledger.taken == []


async def test_a_burst_of_senders_keeps_to_the_concurrency_and_to_each_sessions_order():
    running = set()
    peak = 0
    seen = {}

    @handler
    async def work(turn, event):
        nonlocal peak
        running.add(turn.session)
        peak = max(peak, len(running))
        await anyio.sleep(0.002)
        running.remove(turn.session)
        seen.setdefault(turn.session, []).append(event.data)

    async with kernel_with(work, worker={"concurrency": 6}) as kernel:
        await asyncio.gather(*(kernel.run("test.work", n, session=f"s{n % 40}") for n in range(200)))
    assert peak == 6
    assert seen == {f"s{first}": list(range(first, 200, 40)) for first in range(40)}


async def test_a_take_that_crosses_a_claim_does_not_pass_the_concurrency():
    answer = asyncio.Event()
    running = []
    peak = 0

    class Slow(MemoryLedger):
        async def take(self, handlers, limit, ttl):
            await answer.wait()
            return await super().take(handlers, limit, ttl)

    @handler
    async def work(turn):
        nonlocal peak
        running.append(turn.session)
        peak = max(peak, len(running))
        await answer.wait()
        await anyio.sleep(0.01)
        running.remove(turn.session)

    async with kernel_with(work, worker={"concurrency": 4}, driver=Driver(Slow(), MemoryBus())) as kernel:
        for _ in range(10):
            await kernel.send("test.work")
        answer.set()
        await kernel.idle()
    assert peak == 4


async def test_a_turn_sees_nothing_of_its_senders_context():
    user = contextvars.ContextVar("user", default=None)
    seen = []

    @handler
    async def look():
        seen.append(user.get())

    @hookimpl
    def after_edge():
        seen.append(user.get())

    async with kernel_with(look, after_edge) as kernel:
        user.set("ann")
        await kernel.run("test.look")
    assert seen == [None, None]


async def test_a_sender_that_is_cancelled_during_its_commit_strands_no_lease(tmp_path, monkeypatch):
    committing = threading.Event()
    go_on = threading.Event()
    real_commit = _database.Database._commit

    def slow_commit(self, clock):
        committing.set()
        go_on.wait(20)
        real_commit(self, clock)

    config = Config({"url": f"sqlite:///{tmp_path}/state.db", "worker": {"lease": 600}})
    async with sqlite.connect(config) as driver, Kernel(config, plugins=[plugin(echo)], driver=driver) as kernel:
        monkeypatch.setattr(_database, "SLOW_SYNC", -1)  # so that it syncs on a thread
        monkeypatch.setattr(_database.Database, "_commit", slow_commit)
        sender = asyncio.create_task(kernel.send("test.echo", 1, session="s"))
        await anyio.to_thread.run_sync(committing.wait)
        assert await kernel.sessions() == []  # nor does a read see what is not committed
        sender.cancel()
        go_on.set()
        with anyio.fail_after(20):
            assert isinstance(await kernel.run("test.echo", 2, session="s"), Committed)
        assert [turn.event.data for turn in await kernel.history("s")] == [1, 2]


async def test_only_a_message_whose_sender_awaits_just_the_ending_goes_unsynced():
    @tool
    async def charge():
        assert ledger.batches[-1].durable

    @handler
    async def pay(turn):
        await turn.call("charge")

    def was_synced(session):
        return next(batch.durable for batch in ledger.batches if (session, "test.pay") in batch.wakes)

    ledger = Watched()
    async with kernel_with(pay, charge, driver=Driver(ledger, MemoryBus())) as kernel:
        assert isinstance(await kernel.run("test.pay", session="run"), Committed)
        assert ledger.batches[-1].durable
        await kernel.run("test.pay", session="with an id", id="a")
        await kernel.send("test.pay", session="send")
        async with kernel.stream("test.pay", session="stream"):
            pass
    assert [was_synced(session) for session in ("run", "with an id", "send", "stream")] == [False, True, True, True]


async def test_what_nobody_waits_to_have_synced_is_synced_soon_all_the_same(tmp_path, monkeypatch):
    commits = []
    real_commit = _database.Database._commit

    def noted_commit(self, clock):
        commits.append((self._writer.execute("PRAGMA synchronous").fetchone()[0], self._writer.total_changes))
        real_commit(self, clock)

    @tool
    async def charge(): ...

    @handler
    async def pay(turn):
        await turn.call("charge")
        unsynced = len(commits)
        assert commits[-1][0] == 1  # NORMAL
        await until(
            lambda: any(mode == 2 and changes > commits[unsynced - 1][1] for mode, changes in commits[unsynced:])
        )

    monkeypatch.setattr(_database.Database, "_commit", noted_commit)
    config = {"url": f"sqlite:///{tmp_path}/state.db"}
    async with kernel_with(pay, charge, config=config, worker={"retries": 0}) as kernel:
        assert isinstance(await kernel.run("test.pay"), Committed)
