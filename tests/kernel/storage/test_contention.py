"""Many turns on one key do little more work than on their own keys, and none loses for ever."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest

from quiesce import Committed, Event, Turn, handler, tool
from quiesce._values import _json
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import distant, new_store, running


@asynccontextmanager
async def hammering(store, latency=0.0, every=0.02):
    """Another process adds to a counter without end."""

    @handler
    async def count(turn: Turn):
        turn.state.add("n/counter")

    async def repeat():
        while True:
            await rival.run("test.count", session="rival")
            await anyio.sleep(every)

    async with running(count, store=distant(store, latency)) as rival, anyio.create_task_group() as tasks:
        tasks.start_soon(repeat)
        yield
        tasks.cancel_scope.cancel()


async def test_turns_that_wait_on_one_key_commit_no_more_than_on_their_own():
    @handler
    async def work(turn: Turn):
        return await turn.wait("go")

    store = distant(new_store(), 0.002)
    async with running(work, store=store) as kernel:
        await asyncio.gather(*(kernel.run("test.work", session=f"s{n}") for n in range(200)))
        await kernel.put("go", 1)
        await kernel.idle()
        assert all([(await kernel.history(f"s{n}"))[0].result == 1 for n in range(200)])
    assert store.services[Counter]["session commit"] == 400
    assert store.services[Counter]["get"] < 200 * 15


@pytest.mark.parametrize("workers", [1, 3])
async def test_turns_that_get_and_put_one_key_run_about_twice(workers):
    runs, store = Counter(), new_store()

    @handler
    async def work(turn: Turn):
        runs[turn.session] += 1
        seen = await turn.state.get("n", 0)
        await anyio.sleep(0.005)
        turn.state.put("n", seen + 1)

    async def share(part):
        async with running(work, store=distant(store, 0.002), role="caller") as kernel:
            await asyncio.gather(*(kernel.run("test.work", session=f"s{n}") for n in range(part, 128, workers)))
            return await kernel.get("n")

    assert max(await asyncio.gather(*map(share, range(workers)))) == 128
    assert max(runs.values()) <= (2 if workers == 1 else 10) and runs.total() < 4 * 128


@pytest.mark.parametrize("seconds", [0.2, 30])
@pytest.mark.parametrize("read", ["get", "scan"])
async def test_a_slow_reader_of_a_busy_counter_gets_its_way_and_the_log_names_the_key(read, seconds, caplog):
    runs, store = [], new_store()

    @handler
    async def work(turn: Turn):
        runs.append(await (turn.state.get("n/counter") if read == "get" else turn.state.scan("n")))
        await anyio.sleep(seconds)
        turn.state.put("copy", runs[-1])

    async with hammering(store, every=0.02 if seconds < 1 else 0.4), running(work, store=store) as kernel:
        assert isinstance(await kernel.run("test.work", session="s"), Committed)
        counted = await kernel.get("n/counter")
        await anyio.sleep(1)
        assert await kernel.get("n/counter") > counted
    assert 1 < len(runs) <= 6
    assert 'session "s" has lost 3 times' in caplog.text and '"n/' in caplog.text


@pytest.mark.parametrize("every", [1, 0.001])
async def test_a_wide_commit_from_far_away_lands_beside_a_busy_counter(every):
    @handler
    async def work(turn: Turn):
        turn.state.add("n/counter")
        for n in range(100):
            turn.state.put(f"rows/{n}", n)

    far = distant(store := new_store(), 0.02)
    async with hammering(store, every=every), running(work, store=far) as kernel:
        with anyio.fail_after(2):
            assert isinstance(await kernel.run("test.work"), Committed)
    assert far.services[Counter]["get"] < 150


async def test_a_turn_that_sticks_while_it_is_first_in_line_holds_the_others_only_for_a_while():
    runs = []

    @handler
    async def stuck(turn: Turn):
        runs.append(await turn.state.get("n"))
        await anyio.sleep(0.1 if len(runs) == 1 else 500)

    async with running(stuck, drain=0) as kernel:
        await kernel.send("test.stuck")
        await anyio.sleep(0.05)
        await kernel.put("n", 1)
        await anyio.sleep(0.2)
        with anyio.fail_after(1.5):
            await kernel.put("n", 2)
    assert runs == [None, 1]


async def test_a_worker_that_dies_while_others_give_way_to_it_is_soon_forgotten():
    store, runs = new_store(), []

    @handler
    async def work(turn: Turn):
        runs.append(await turn.state.get("n/counter"))
        await anyio.sleep(0.2)
        if len(runs) == 4:
            kernel.link.crash()

    async with hammering(store):
        async with running(work, store=store) as kernel:
            await kernel.run("test.work")
        async with running(store=store, role="client") as client:
            before = await client.get("n/counter")
            await anyio.sleep(6)
            assert len(runs) == 4 and await client.get("n/counter") > before


async def test_two_that_each_write_what_the_other_reads_both_finish():
    store = new_store()

    @tool(effect="idempotent")
    async def note(): ...

    @handler
    async def work(turn: Turn, event: Event):
        seen = await turn.state.get(event.data[0], 0)
        await anyio.sleep(0.1)
        await turn.call("note")
        turn.state.put(event.data[0], seen + 1)
        turn.state.add(event.data[1])

    async with running(work, note, store=store), running(work, note, store=distant(store, 0.02)) as kernel:
        await asyncio.gather(*(kernel.run("test.work", ["ab", "ba"][n % 2]) for n in range(40)))
        assert await kernel.scan() == {"a": 40, "b": 40}


async def test_many_appends_encode_their_list_once(monkeypatch):
    sizes, real = [], _json.dumps
    monkeypatch.setattr(_json, "dumps", lambda value: sizes.append(len(data := real(value))) or data)

    @handler
    async def work(turn: Turn):
        for n in range(2000):
            turn.state.append("list", n)

    async with running(work) as kernel:
        await kernel.run("test.work")
        assert await kernel.get("list") == [*range(2000)]
    assert sum(sizes) < 10 * max(sizes)
