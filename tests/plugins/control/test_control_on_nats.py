import json

import anyio
import msgspec

from quiesce import Event, Kernel, Turn, handler, on, tool
from quiesce.contracts.control import Children, Timers
from quiesce.contracts.stores import Collection, Stores
from tests.nats_servers import bare_client, nats_server, on_nats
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
        await until(lambda: one.history("test.rung"), 60)
        assert await one.get("budgets/sessions/test.rung/ever/calls") == 2  # before its approval, and after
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


async def test_customers_on_a_subject_are_kept_apart_and_answered_while_a_refund_waits(on_nats):
    refunds, facts = [], Collection("facts", msgspec.defstruct("Fact", ["text"]), scoped=True)

    @tool(effect="none")
    async def note(fact: str, turn: Turn, stores: Stores) -> str:
        stores.open(turn, facts).put(fact, facts.type(fact))
        return "; ".join(await stores.open(turn, facts).scan())

    @tool
    async def refund(turn: Turn) -> str:
        refunds.append(turn.scope)
        return "refunded"

    steps = [
        {"when": "^I (?P<fact>.+)", "calls": [{"name": "note", "arguments": {"fact": "$fact"}}]},
        {"when": "^Refund", "calls": [{"name": "refund"}]},
        {"when": "jobs.finished.*refunded", "text": "It has gone through."},
    ]
    where = {"session": "customer-{tokens.1}", "scope": "{tokens.1}", "reply": "answers.{tokens.1}"}
    config = on_nats | {
        "triggers": [{"subject": "support.*", "prompt": "{data.text}", **where}],
        "permissions": {"defer": ["refund"]},
        "models": {"default": {"backend": "scripted", "steps": steps}},
    }
    namespace = config["nats"]["namespace"]
    one, other = (Kernel(config, plugins=[plugin(note, refund)]) for _ in range(2))
    async with one, other, bare_client(config) as bare:

        async def say(customer, text):
            answers = await bare.subscribe(f"{namespace}.answers.{customer}")
            await bare.publish(f"{namespace}.support.{customer}", json.dumps({"text": text}).encode())
            return json.loads((await answers.next_msg(20)).data)["result"]["text"]

        async def told():
            return (await one.history("customer-bob"))[-1].result == {"text": "It has gone through."}

        assert [await say("ann", "I sing"), await say("bob", "I hum")] == ["sing", "hum"]
        assert "awaits approval" in await say("bob", "Refund it")
        assert await say("bob", "I wait") == "hum; wait"
        [question] = await until(desk(other).pending)
        await desk(other).answer(question.id, True, by="staff")
        await until(told)
    assert refunds == ["bob"]
