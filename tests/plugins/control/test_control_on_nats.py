import anyio

from quiesce import Event, Kernel, Turn, handler, on, tool
from quiesce.contracts.control import Children, Timers
from tests.nats_servers import nats_server, on_nats
from tests.plugins.programs.test_programs import call, search
from tests.plugins.programs.test_saved import TITLES
from tests.plugins.rig import desk
from tests.support import plugin, until

__all__ = ["nats_server", "on_nats"]


async def test_schedules_filters_timers_children_approvals_budgets_and_programs_work_across_workers(on_nats):
    paid, ticks, hanging = [], [], anyio.Event()

    @tool
    async def pay(amount: int) -> None:
        paid.append(amount)

    @handler(name="start")
    async def start(turn: Turn, event: Event, timers: Timers):
        await timers.set(turn, "t", "rung", event.data, after=0.2)

    @on("rung")
    async def rung(turn: Turn, event: Event, children: Children):
        await children.run(turn, "call", {"tool": "pay", "args": event.data})

    @on("tick")
    async def tick(event: Event):
        ticks.append((event.data["time"], event.time))

    @handler(name="hang")
    async def hang(turn: Turn, event: Event, children: Children):
        if event.data:
            await children.run(turn, "hang", event.data - 1)
        hanging.set()
        await anyio.sleep_forever()

    config = on_nats | {
        "schedules": [{"name": "s", "every": 0.5, "subject": "tick"}],
        "triggers": [{"subject": "orders", "handler": "start", "when": "data.amount > 1"}],
        "permissions": {"ask": ["pay"]},
        "budgets": {"session": {"calls": 100}},
    }
    plugins = [plugin(pay, start, rung, tick, hang, search)]
    async with Kernel(config, plugins=plugins) as one, Kernel(config, plugins=plugins) as two:
        for amount in (1, 2):
            await one.emit("orders", {"amount": amount})
        [question] = await until(desk(two).pending, 60)
        await desk(one).answer(question.id, True, by="ann")
        await until(lambda: one.get("budgets/sessions/test.rung/ever/calls"), 60)
        assert paid == [2]

        await until(lambda: len(set(ticks)) > 2, 60)
        assert len(set(ticks)) == len(dict(ticks))

        await call(one, "save_program", code=TITLES)
        await until(lambda: all("saved:titles" in kernel.mounts.tools for kernel in (one, two)), 60)
        assert await call(two, "titles", queries=["a"]) == ["A"]

        await one.send("hang", 2, session="family")
        await hanging.wait()
        await two.cancel("family")

        async def all_cancelled():
            turns = [turn for session in await one.sessions() for turn in await one.history(session)]
            return [turn.status for turn in turns if turn.handler == "hang"] == ["cancelled"] * 3

        await until(all_cancelled, 60)
