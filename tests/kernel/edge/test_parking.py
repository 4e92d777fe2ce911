"""A turn is parked when all of it waits, however long its other parts take."""

import asyncio
import weakref
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar

import anyio
import pytest

from quiesce import Committed, Event, Turn, Waiting, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import running


async def with_gather(first, second):
    await asyncio.gather(first(), second())


async def with_a_task_group(first, second):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(second)
        await first()


async def with_asyncios_task_group(first, second):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(first())
        tasks.create_task(second())


async def with_a_loose_task(first, second):
    task = asyncio.create_task(first())
    await second()
    await task


async def with_asyncio_wait(first, second):
    await asyncio.wait([asyncio.ensure_future(asyncio.wait_for(each(), 1000)) for each in (first, second)])


async def inside_a_generator(first, second):
    @asynccontextmanager
    async def group():
        async with anyio.create_task_group() as tasks:
            yield tasks

    async with group() as tasks:
        tasks.start_soon(first)
        tasks.start_soon(second)


TOGETHER = [
    with_gather,
    with_a_task_group,
    with_asyncios_task_group,
    with_a_loose_task,
    with_asyncio_wait,
    inside_a_generator,
]


async def on_a_future(seconds):
    future = asyncio.get_running_loop().create_future()
    handle = future.get_loop().call_later(seconds, future.set_result, None)
    try:
        await future
    finally:
        handle.cancel()


@handler
async def answer(turn: Turn, event: Event):
    turn.state.put(event.data, True)


@pytest.mark.parametrize("in_a_tool", [False, True])
@pytest.mark.parametrize(("pause", "seconds"), [(asyncio.sleep, 0.001), (anyio.sleep, 0.1), (on_a_future, 30)])
@pytest.mark.parametrize("together", TOGETHER)
async def test_a_wait_does_not_park_the_work_that_would_end_it(together, pause, seconds, in_a_tool):
    @tool(effect="none")
    async def both(turn: Turn):
        async def late():
            await pause(seconds)
            await turn.send("go", "k", handler="test.answer")

        await together(lambda: turn.wait("k"), late)

    @handler
    async def work(turn: Turn):
        await (turn.call("both") if in_a_tool else both(turn))

    async with running(work, both, answer) as kernel:
        assert isinstance(await kernel.run("test.work"), Committed)


def timer(seconds):
    """Work that is no task, as a thread's or a socket's is."""
    future = asyncio.get_running_loop().create_future()
    future.get_loop().call_later(seconds, future.set_result, None)
    return future


WORK = {
    "gathered futures": lambda kernel: asyncio.gather(timer(1), timer(2)),
    "a future with a time limit": lambda kernel: asyncio.wait_for(timer(1), 10),
    "a sleep with a time limit": lambda kernel: asyncio.wait_for(asyncio.sleep(1), 10),
    "the first of some futures": lambda kernel: asyncio.wait([timer(1)]),
    "a shielded future": lambda kernel: asyncio.shield(timer(1)),
    "another turn": lambda kernel: kernel.run("test.slow"),
}


@pytest.mark.parametrize("what", WORK)
async def test_work_behind_one_of_asyncios_wrappers_is_still_work(what):
    @handler
    async def slow():
        await anyio.sleep(1)

    @handler
    async def work(turn: Turn):
        async def late():
            await WORK[what](kernel)
            await turn.send("go", "k", handler="test.answer")

        await asyncio.gather(turn.wait("k"), late())

    async with running(work, slow, answer) as kernel:
        assert isinstance(await kernel.run("test.work"), Committed)


@pytest.mark.parametrize("wrap", [asyncio.shield, lambda wait: asyncio.wait_for(asyncio.ensure_future(wait), 100)])
async def test_a_wait_behind_one_of_asyncios_wrappers_is_parked(wrap):
    @handler
    async def work(turn: Turn):
        await wrap(turn.wait("k"))

    async with running(work) as kernel:
        with anyio.fail_after(0.1):
            assert isinstance(await kernel.run("test.work"), Waiting)


@pytest.mark.parametrize("gate", [asyncio.Lock, anyio.Lock, asyncio.Semaphore, lambda: anyio.CapacityLimiter(1)])
@pytest.mark.parametrize("together", TOGETHER)
async def test_tasks_that_only_wait_for_a_waiting_one_are_parked_with_it(together, gate):
    @handler
    async def work(turn: Turn):
        lock = gate()

        async def one_at_a_time():
            async with lock:
                await turn.wait("k")

        await together(one_at_a_time, one_at_a_time)

    async with running(work) as kernel:
        with anyio.fail_after(0.1):
            assert isinstance(await kernel.run("test.work"), Waiting)


@pytest.mark.parametrize("ending", ["the key is set", "its deadline", "it is called idle"])
async def test_a_task_that_never_rests_is_named_and_does_not_strand_the_wait(ending, caplog):
    @handler(deadline=60)
    async def work(turn: Turn):
        async def tick():
            while True:
                await anyio.sleep(1)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(tick, name="idle ticker" if ending == "it is called idle" else "ticker")
            await turn.wait("k")
            tasks.cancel_scope.cancel()

    async with running(work) as kernel:
        await kernel.send("test.work", session="s")
        await anyio.sleep(100 if ending == "its deadline" else 10)
        await kernel.put("k", 1)
        await anyio.sleep(1)
        assert [turn.status for turn in await kernel.history("s")] == ["committed"]
    assert ("its task at test_parking.py:" in caplog.text) == (ending != "it is called idle")


async def test_a_task_that_a_finished_call_left_behind_is_not_the_turns():
    left = []

    @tool(effect="none")
    async def connect():
        left.append(asyncio.create_task(asyncio.sleep(1000)))

    @handler
    async def work(turn: Turn):
        await turn.call("connect")
        await turn.wait("k")

    async with running(work, connect) as kernel:
        with anyio.fail_after(0.1):
            assert isinstance(await kernel.run("test.work"), Waiting)
    left[0].cancel()


@pytest.mark.parametrize("together", TOGETHER)
async def test_work_that_ends_just_as_the_kernel_looks_is_not_missed(together):
    @handler
    async def work(turn: Turn, event: Event):
        async def late():
            await together(lambda: anyio.sleep(event.data), lambda: anyio.sleep(event.data))
            await turn.send("go", turn.id, handler="test.answer")

        await asyncio.gather(turn.wait(turn.id), late())

    async with running(work, answer) as kernel:
        for hundredths in range(1, 10):
            assert isinstance(await kernel.run("test.work", hundredths / 100), Committed)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # threads take real time
async def test_a_plain_tool_that_waits_from_its_thread_is_parked():
    @tool(effect="none")
    def ask(turn: Turn):
        return anyio.from_thread.run(turn.wait, "k")

    @handler
    async def work(turn: Turn):
        return await turn.call("ask")

    async with running(work, ask) as kernel:
        with anyio.fail_after(20):
            assert isinstance(await kernel.run("test.work", id="m"), Waiting)
            await kernel.put("k", 1)
            assert (await kernel.run("test.work", id="m", through_waits=True)).result == 1


class Relay:
    """As a framework's run is: its tasks meet at an event."""

    def __init__(self):
        self.done = asyncio.Event()

    def close(self):
        pass


RELAY = ContextVar("relay")


@pytest.mark.parametrize("through", ["a context", "a weak reference", "an exit stack"])
async def test_a_turn_parks_however_its_own_tasks_hold_what_they_wait_for(through):
    @handler
    async def work(turn):
        relay = Relay()

        async def fetch(find):
            value = await turn.wait("go")
            find().done.set()
            return value

        with ExitStack() as stack:
            if through == "a context":
                RELAY.set(relay)
            if through == "an exit stack":
                stack.callback(relay.close)
            task = asyncio.create_task(fetch(weakref.ref(relay) if through == "a weak reference" else lambda: relay))
            await relay.done.wait()
        return await task

    async with running(work) as kernel:
        began = anyio.current_time()
        assert isinstance(await kernel.run("test.work", id="m"), Waiting)
        assert anyio.current_time() - began < 1
        await kernel.put("go", 7)
        assert (await kernel.run("test.work", id="m", through_waits=True)).result == 7


async def test_a_task_that_others_can_find_by_a_weak_reference_keeps_its_turn_awake():
    relays = weakref.WeakValueDictionary()
    runs = []

    @handler
    async def work(turn):
        runs.append(1)
        relay = relays["only"] = Relay()
        return await asyncio.gather(turn.wait("go"), relay.done.wait())

    async with running(work) as kernel:
        running_turn = asyncio.create_task(kernel.run("test.work", id="m", through_waits=True))
        await anyio.sleep(3)
        await kernel.put("go", 7)
        await anyio.sleep(3)
        relays["only"].done.set()
        assert (await running_turn).result == [7, True]
        assert runs == [1]


async def test_a_handler_that_parks_with_its_calls_is_not_kept_awake_by_its_own_tasks():
    runs = []

    @handler
    async def work(turn):
        runs.append(asyncio.Event())  # held from outside, so whoever waits for it seems to be at work
        turn.park_with_calls()
        helper = asyncio.create_task(runs[-1].wait())
        try:
            return await turn.wait("go")
        finally:
            helper.cancel()

    async with running(work) as kernel:
        began = anyio.current_time()
        assert isinstance(await kernel.run("test.work", session="s"), Waiting)
        assert anyio.current_time() - began < 1
        await anyio.sleep(100)
        assert len(runs) == 1
        await kernel.put("go", 7)
        await kernel.idle()
        assert (await kernel.history("s"))[0].result == 7
