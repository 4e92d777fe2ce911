"""Sessions that a commit leases, beside other workers, drains and floods."""

import asyncio
import subprocess
import sys

import anyio
import msgspec
import pytest

from quiesce import Committed, Kernel, handler
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce.drivers.nats._stream import Stream
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.support import kernel_with, plugin, until

pytestmark = pytest.mark.anyio

KILLED_AFTER_A_SEND = """
import asyncio, json, os, signal, sys
from types import SimpleNamespace
from quiesce import Kernel, handler

@handler
async def echo():
    await asyncio.sleep(600)

async def main():
    async with Kernel(json.loads(sys.argv[1]), plugins=[SimpleNamespace(__name__="test", echo=echo)]) as kernel:
        await kernel.send("test.echo", 1, session="s")
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


@pytest.fixture(params=["sqlite", "nats"])
def config(request, tmp_path):
    if request.param == "nats":
        return request.getfixturevalue("on_nats")
    return {"url": f"sqlite:///{tmp_path}/state.db"}


@handler
async def echo(event):
    return event.data


async def test_messages_that_are_sent_together_to_one_session_keep_their_order(config):
    async with kernel_with(echo, config=config) as kernel:
        await asyncio.gather(*(kernel.send("test.echo", number, session="s") for number in range(20)))
        await kernel.idle()
        assert [turn.result for turn in await kernel.history("s")] == list(range(20))


async def test_a_session_moves_between_workers_that_each_claim_it(config):
    async with kernel_with(echo, config=config) as first, kernel_with(echo, config=config) as second:
        for number in range(0, 12, 2):
            await first.send("test.echo", number, session="s")
            await second.run("test.echo", number + 1, session="s")
        assert [turn.result for turn in await first.history("s")] == list(range(12))


async def test_a_message_outlasts_a_worker_that_is_killed_as_its_send_returns(config, tmp_path):
    config = config | {"worker": {"lease": 0.5}}
    command = [sys.executable, "-c", KILLED_AFTER_A_SEND, msgspec.json.encode(config)]
    assert subprocess.run(command, cwd=tmp_path, timeout=60).returncode == -9
    async with kernel_with(echo, config=config) as kernel:
        assert [turn.result for turn in await until(lambda: kernel.history("s"))] == [1]


async def test_a_drain_gives_back_the_lease_that_a_cancelled_senders_commit_brings(on_nats, monkeypatch):  # noqa: F811
    stored = asyncio.Event()
    real_write = Stream.write

    async def answer_late(self, messages):
        last = await real_write(self, messages)
        if not stored.is_set() and messages[-1].subject.endswith(".s.lease"):
            stored.set()
            await anyio.sleep(0.2)
        return last

    monkeypatch.setattr(Stream, "write", answer_late)
    monkeypatch.setattr("quiesce._scheduler._scheduler._LATE_GRANT", 20)  # however slow the machine is
    async with kernel_with(echo, config=on_nats, worker={"lease": 600, "drain": 20}) as kernel:
        sender = asyncio.create_task(kernel.send("test.echo", 1, session="s"))
        await stored.wait()
        sender.cancel()
    async with kernel_with(echo, config=on_nats) as kernel:
        assert [turn.result for turn in await until(lambda: kernel.history("s"))] == [1]


async def test_a_scope_that_both_claims_and_is_taken_leaves_slots_for_another():
    may_answer = asyncio.Event()
    is_asked = asyncio.Event()
    end = asyncio.Event()
    running = []

    class Slow(MemoryLedger):
        async def take(self, handlers, limit, ttl):
            is_asked.set()
            await may_answer.wait()
            return await super().take(handlers, limit, ttl)

    @handler
    async def slow(turn):
        running.append(turn.session)
        await end.wait()

    driver = Driver(Slow(), MemoryBus())
    async with (
        kernel_with(slow, echo, worker={"concurrency": 32}, driver=driver) as kernel,
        Kernel({"url": "memory://"}, role="client", driver=driver) as client,
    ):
        await is_asked.wait()
        for _ in range(40):
            await client.send("test.slow", scope="flood")
        flood = [asyncio.create_task(kernel.run("test.slow", scope="flood")) for _ in range(16)]
        await until(lambda: len_is(client.sessions(), 56))
        may_answer.set()
        try:
            await until(lambda: len(running) >= 28)
            assert len(running) == 28
            with anyio.fail_after(20):
                assert isinstance(await kernel.run("test.echo", scope="quiet"), Committed)
        finally:
            end.set()
        await asyncio.gather(*flood)


async def len_is(listing, count):
    return len(await listing) == count


async def test_a_worker_that_claims_a_session_with_anothers_message_first_tells_the_other():
    never_polls = Driver(MemoryLedger(), MemoryBus(), quiet_for=lambda: 600.0)
    lost = msgspec.structs.replace(never_polls, bus=MemoryBus())
    settings = {"url": "memory://"}
    async with (
        kernel_with(echo, driver=never_polls) as kernel,
        Kernel(settings, plugins=[plugin(echo, name="other")], driver=never_polls),
        Kernel(settings, role="client", driver=lost) as unheard,
    ):
        await unheard.send("other.echo", 1, session="s")
        await kernel.send("test.echo", 2, session="s")
        await until(lambda: len_is(kernel.history("s"), 2))
