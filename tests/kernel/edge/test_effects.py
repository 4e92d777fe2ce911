"""An effect is neither cut short nor started by something that happens around it."""

import asyncio
import threading

import anyio
import pytest

from quiesce import CallError, Committed, Event, OutcomeUnknown, Turn, handler, tool
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, running
from tests.support import plugin


@pytest.mark.parametrize("effect", ["once", "idempotent"])
async def test_a_reload_waits_for_the_effects_of_other_plugins(effect):
    runs = []

    @tool(effect=effect)
    async def pay(step: int):
        runs.append(step)
        await anyio.sleep(100)

    @handler
    async def work(turn: Turn):
        generations = [turn.mounts.number]
        for step in range(2):
            await turn.call("pay", {"step": step})
        return generations

    async with running(work, pay, drain=5) as kernel:
        await kernel.load(plugin(name="other"))
        async with kernel.stream("test.work") as stream:
            await anyio.sleep(1)
            await kernel.reload("other")
            await anyio.sleep(110)
            assert "draining" not in [each.state for each in kernel.plugins]
            assert (await stream.ending()).result == [kernel.mounts.number]
    assert runs == [0, 1]


async def test_a_reload_still_cuts_its_own_plugins_effect_at_the_deadline():
    @tool
    async def pay():
        await anyio.sleep(100)

    @handler
    async def work(turn: Turn):
        with pytest.raises(OutcomeUnknown):
            await turn.call("pay")

    async with running(work, pay, drain=5) as kernel, kernel.stream("test.work") as stream:
        await anyio.sleep(1)
        await kernel.reload("test")
        with anyio.fail_after(10):
            assert isinstance(await stream.ending(), Committed)


@pytest.mark.parametrize("then", ["once", "idempotent", "send", "wait", "commit", "fail"])
@pytest.mark.parametrize("in_an_effect", [False, True])
async def test_a_cancel_that_returned_true_holds_though_its_notice_is_lost(then, in_an_effect):
    store, ran = new_store(), []

    @tool
    async def slow():
        await anyio.sleep(0.2)
        return "paid"

    @tool(name="once")
    @tool(name="idempotent", effect="idempotent")
    async def act():
        ran.append("effect")

    @handler(retries=0)
    async def work(turn: Turn):
        turn.log("first", await (turn.call("slow") if in_an_effect else slow()))
        turn.state.put("k", 1)
        if then == "fail":
            raise ValueError
        if then != "commit":
            await {"send": turn.send, "wait": turn.wait}.get(then, turn.call)(then)

    deaf = Driver(store.ledger, MemoryBus())
    async with running(work, slow, act, store=store) as worker, running(store=deaf, role="client") as client:
        async with worker.stream("test.work", session="s") as stream:
            await anyio.sleep(0.1)
            assert await client.cancel("s")
            assert (await stream.ending()).cancelled
        [turn] = await client.history("s")
        assert (ran, turn.log[0].data, await client.scan()) == ([], "paid", {})
        assert not await store.ledger.read("events") and len(await store.ledger.read("session/s")) == 1


async def test_cancelling_a_queued_turn_leaves_the_running_one_alone():
    @tool
    async def pay():
        await anyio.sleep(1)

    @handler
    async def work(turn: Turn):
        for _ in range(2):
            await turn.call("pay")

    async with running(work, pay) as kernel:
        turns = [(await kernel.send("test.work", session="s"))[1] for _ in range(3)]
        await anyio.sleep(0.5)
        assert await kernel.cancel("s", turns[1])
        await kernel.idle()
        assert [turn.status for turn in await kernel.history("s")] == ["committed", "cancelled", "committed"]


async def test_a_call_queues_for_a_thread_before_its_effect_and_its_time_begin(caplog):
    busy, most, lock = set(), [], threading.Lock()

    @tool(timeout=1)
    def pay(n: int) -> int:
        with lock:
            busy.add(n)
            most.append(len(busy))
        return n

    async def slowly(n):
        await anyio.sleep(0.6)
        busy.remove(n)
        return n

    @tool(timeout=1)
    def pay_slowly(n: int) -> int:
        return slowly(pay(n))  # virtual time stands still in a thread

    @handler
    async def work(turn: Turn, event: Event):
        return await turn.call("pay_slowly", {"n": event.data})

    async with running(work, pay_slowly, threads=4) as kernel:
        endings = await asyncio.gather(*(kernel.run("test.work", n) for n in range(48)))
    assert [ending.result for ending in endings] == [*range(48)] and max(most) == 4
    assert 'a call to "pay_slowly" has waited 5 s for one of the 4 threads' in caplog.text


@pytest.mark.parametrize("leases", [2, 6])
async def test_a_tool_that_stalls_each_worker_for_longer_than_a_lease_commits_and_is_named(leases, caplog):
    store, links, runs = new_store(), {}, []

    def worker(name):
        @tool(effect="idempotent")
        async def crunch():
            runs.append(name)
            links[name].stalled = True
            with anyio.CancelScope(shield=True):
                await anyio.sleep(5 * leases)
            links[name].heal()

        @handler
        async def work(turn: Turn):
            await turn.call("crunch")

        return running(work, crunch, store=store)

    async with worker("a") as a, worker("b") as b, running(store=store, role="client") as client:
        links.update(a=a.link, b=b.link)
        assert isinstance(await client.run("test.work", session="s"), Committed)
    assert len(runs) <= 6
    assert 'session "s" is taken over from a worker that died or stalled, in a call to "crunch"' in caplog.text


async def test_an_effect_in_doubt_is_still_in_doubt_when_its_turn_is_tried_again():
    failures = [ConnectionResetError(), CallError("declined", retry=False)]
    codes = []

    @tool(effect="idempotent", retries=0)
    async def pay():
        raise failures.pop(0)

    @handler
    async def work(turn: Turn):
        try:
            await turn.call("pay")
        except CallError as error:
            codes.append(error.code)
            if failures:
                raise

    async with running(work, pay) as kernel:
        await anyio.sleep(1)  # the virtual clock starts at 0, which an entry takes for no time
        await kernel.run("test.work")
    assert codes == ["outcome_unknown", "outcome_unknown"]


async def test_a_task_that_outlives_a_cancelled_call_is_cancelled_at_its_next_call():
    left = []

    @tool
    async def slow(turn: Turn):
        async def later():
            await anyio.sleep(2)
            await turn.call("slow")

        left.append(asyncio.create_task(later()))
        await anyio.sleep(10)

    @handler
    async def work(turn: Turn):
        with anyio.move_on_after(1):
            await turn.call("slow")
        await anyio.sleep(5)

    async with running(work, slow) as kernel:
        assert isinstance(await kernel.run("test.work"), Committed)
    assert [task.cancelled() for task in left] == [True]
