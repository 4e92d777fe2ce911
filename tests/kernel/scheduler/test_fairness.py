"""How a worker's slots are shared between scopes and priorities, on each driver."""

import anyio
import pytest

from quiesce import InvalidInput, Kernel, Turn, handler, on
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.support import kernel_with, until


@pytest.fixture(params=["sqlite", "nats"])
def config(request, tmp_path):
    return request.getfixturevalue("on_nats") if request.param == "nats" else {"url": f"sqlite:///{tmp_path}/db"}


async def order_of(config, messages):
    started = []

    @handler(name="job")
    async def job(turn: Turn):
        started.append(turn.event.data)

    async with Kernel(config, role="client") as client:
        for name, options in messages:
            await client.send("job", name, **options)
    async with kernel_with(job, config=config, worker={"concurrency": 1}) as kernel:
        await kernel.idle()
    return started


async def test_scopes_take_turns_and_each_keeps_its_order(config):
    messages = [(name, {"scope": name[0]}) for name in ("a1", "a2", "a3", "a4", "b1", "b2")]
    started = await order_of(config, messages)
    assert [sorted(started[:2]), sorted(started[2:4]), started[4:]] == [["a1", "b1"], ["a2", "b2"], ["a3", "a4"]]


async def test_a_higher_priority_goes_first_but_never_within_a_session(config):
    messages = [
        ("batch", {"priority": -1}),
        ("plain", {}),
        ("before the chat", {"session": "s"}),
        ("chat", {"session": "s", "priority": 1}),
    ]
    assert await order_of(config, messages) == ["before the chat", "chat", "plain", "batch"]


async def test_a_flood_leaves_a_slot_for_another_scope(config):
    running, finish = [], anyio.Event()

    @on("jobs", session="{id}", scope="{data}")
    async def job(turn: Turn):
        running.append(turn.scope)
        if turn.scope == "flood":
            await finish.wait()

    async with kernel_with(job, config=config, worker={"concurrency": 16}) as kernel:
        for _ in range(80):
            await kernel.emit("jobs", "flood")
        await until(lambda: len(running) >= 14)
        await kernel.emit("jobs", "other")
        await until(lambda: "other" in running)
        assert running.count("flood") == 14
        finish.set()
        await kernel.idle()
    assert running.count("flood") == 80


async def test_a_trigger_gives_its_priority_and_children_inherit_it():
    started = []

    @on("urgent", priority=5)
    async def urgent(turn: Turn):
        await turn.send("work", "child", handler="job")

    @handler(name="job")
    async def job(turn: Turn):
        started.append(turn.event.data)
        await anyio.sleep(0.02)

    async with kernel_with(urgent, job, worker={"concurrency": 1}) as kernel:
        for _ in range(10):
            await kernel.send("job", "plain")
        await kernel.emit("urgent")
        await kernel.idle()
        with pytest.raises(InvalidInput, match="priority must be a whole number from -100 to 100, not 'high'"):
            await kernel.send("job", priority="high")
    assert started.index("child") < 9
