import asyncio
import random
from datetime import timedelta

import anyio
import pytest

from quiesce import Turn, Waiting, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, run_until_crash, running


async def finish(kernel):
    return await kernel.run("test.work", session="s", id="m", through_waits=True)


@pytest.mark.parametrize("length", [lambda: 100, lambda: timedelta(seconds=100), lambda: 100 + random.random()])
async def test_a_sleep_outlasts_its_worker_and_counts_from_its_first_attempt(length):
    @handler
    async def work(turn: Turn):
        for _ in range(3):
            await turn.sleep(length())
        return anyio.current_time()

    await run_until_crash(work, store=(store := new_store()))
    await anyio.sleep(50)
    async with running(work, store=store) as kernel:
        assert 300 <= (await finish(kernel)).result < 307
        assert not await store.ledger.scan("state/")


async def test_parallel_sleeps_keep_their_own_lengths_whichever_starts_first():
    runs, woke = [], {}

    @handler
    async def work(turn: Turn):
        async def nap(seconds):
            await turn.sleep(seconds)
            woke.setdefault(seconds, anyio.current_time())

        runs.append(1)
        await asyncio.gather(*map(nap, [10, 100][:: 1 if len(runs) % 2 else -1]))

    async with running(work) as kernel:
        await finish(kernel)
    assert woke == {10: pytest.approx(10, abs=1), 100: pytest.approx(100, abs=1)}


async def test_a_sleep_holds_no_slot_and_ends_early_when_its_key_is_set():
    @handler
    async def work(turn: Turn):
        await turn.sleep(turn.event.data)

    async with running(work, concurrency=1) as kernel:
        waiting = await kernel.run("test.work", 86400, session="s", id="m")
        assert isinstance(waiting, Waiting) and (await kernel.run("test.work", 0)).result is None
        await kernel.put(waiting.keys[0], True)
        await finish(kernel)
        assert anyio.current_time() < 5 and not await kernel.scan()


@pytest.mark.parametrize("length", ["5", None, float("nan")])
async def test_a_length_that_is_no_number_is_refused(length):
    @handler
    async def work(turn: Turn):
        await turn.sleep(length)

    async with running(work) as kernel:
        assert "needs a number of seconds" in (await finish(kernel)).error


@pytest.mark.parametrize("timeout", ["3d", timedelta(days=3), float("nan")])
async def test_a_timeout_that_is_no_number_is_refused(timeout):
    @handler
    async def work(turn: Turn):
        await turn.wait("never", timeout=timeout)

    async with running(work) as kernel:
        assert "the timeout of wait() needs a number of seconds" in (await finish(kernel)).error


async def test_a_hold_is_no_ending_and_makes_no_read_binding():
    @tool(effect="none")
    async def bump(turn: Turn) -> None:
        turn.state.put("n", await turn.state.get("n", 0) + 1)

    @handler
    async def work(turn: Turn):
        await turn.call("bump")
        if not await kernel.get("go"):
            await turn.hold("go", timeout=600)

    async def release():
        await anyio.sleep(5)
        await kernel.put("n", 10)
        await kernel.put("go", True)

    async with running(work, bump) as kernel:
        ending, _ = await asyncio.gather(kernel.run("test.work"), release())
        assert (ending.result, await kernel.get("n")) == (None, 11) and anyio.current_time() < 6
