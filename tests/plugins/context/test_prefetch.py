"""`prefetch = true`: what is read ahead, what never is, and what is kept."""

import json
from collections import Counter

import anyio
import pytest

from quiesce import CallError, Committed, Turn, Waiting, tool
from quiesce.chat import Conversations
from quiesce.contracts.context import READING_AHEAD
from quiesce.contracts.messages import ToolCall, ToolResult
from quiesce.contracts.prefetch import Prefetcher
from quiesce.shared.read_ahead import split_reads
from quiesce_plugins.context.prefetch import _evidence, _prefetcher
from tests.benchmarks.prefetch import PRICE, bills, compare
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store
from tests.plugins.rig import desk, running
from tests.support import ROOT

AGENT = {"default": {"prefetch": True, "instructions": "Help. " * 3000}}
RECORDED = ROOT.parent / "shared/data/recorded/tau2"


@pytest.fixture(autouse=True)
def no_turn_is_held_out(monkeypatch):
    monkeypatch.setattr(_prefetcher, "_HELD_OUT", 2**200)


def ahead_in(messages):
    results = [block for message in messages for block in message.content if isinstance(block, ToolResult)]
    return [read for result in results for read in split_reads(result)[1]]


class Clerk:
    """A model with a routine for the customer in its prompt. It asks only for what it has not been given."""

    def __init__(self, *steps, listens=True):
        self.steps = steps or ("customer", "order 1", "order 2")
        self.listens = listens
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        since = max(at for at, message in enumerate(request.messages) if message.role == "user" and message.text)
        name = request.messages[since].text
        steps = [self._call(step, name) for step in self.steps]
        given = []
        for message in request.messages[since:]:
            for call in message.calls:
                steps = steps[steps.index((call.name, call.arguments)) + 1 :]
                given = [] if call.name == "refund" else given
            given += [(read.name, read.arguments) for read in ahead_in([message])]
        for step in steps:
            if not (self.listens and step in given):
                return [ToolCall("", *step)]
        return "Done."

    def _call(self, step, name):
        tool, _, number = step.partition(" ")
        return (tool, {"id": f"{name}-{number}"}) if number else (tool, {"name": name})


@tool(effect="none")
async def customer(name: str) -> dict:
    return {"orders": [f"{name}-1", f"{name}-2"]}


@tool(effect="none")
async def order(id: str) -> str:
    return f"{id} is on its way"


async def ask(kernel, clerk, name, **options):
    """Returns how many model calls it took, and what was read ahead."""
    before = len(clerk.requests)
    ending = await kernel.run("agent:default", name, **options)
    assert isinstance(ending, Committed), ending
    return len(clerk.requests) - before, ahead_in(clerk.requests[-1].messages)


async def teach(kernel, clerk, times=4, **options):
    for number in range(times):
        await ask(kernel, clerk, f"pupil{number}", **options)


async def rules(kernel):
    return await kernel.mounts.services(Prefetcher)["prefetcher"].rules()


async def test_reads_that_follow_a_result_come_with_it():
    clerk = Clerk()
    async with running(customer, order, model=clerk, agents=AGENT) as kernel:
        assert await ask(kernel, clerk, "first") == (4, [])
        await teach(kernel, clerk)
        calls, reads = await ask(kernel, clerk, "ann")
        [rule] = await rules(kernel)
    assert (calls, [read.text for read in reads]) == (2, ["ann-1 is on its way", "ann-2 is on its way"])
    assert [message.role for message in clerk.requests[-1].messages] == ["user", "assistant", "user"]
    assert (rule.rule, rule.rate) == ("after customer: order(id=customer.result.orders[*])", 1)
    assert rule.made == rule.hits == rule.saved_calls > 0


async def test_it_is_off_by_default():
    clerk = Clerk()
    async with running(customer, order, model=clerk) as kernel:
        await teach(kernel, clerk)
        assert await ask(kernel, clerk, "ann") == (4, [])
        assert await kernel.scan("prefetch") == {}


async def test_another_worker_has_the_rules_and_sends_the_same_prefix():
    clerk = Clerk()
    store = new_store()
    async with running(customer, order, model=clerk, agents=AGENT, store=store) as kernel:
        await teach(kernel, clerk)
        await ask(kernel, clerk, "ann", session="s")
    sent = clerk.requests[-1].messages
    async with running(customer, order, model=clerk, agents=AGENT, store=store) as kernel:
        calls, reads = await ask(kernel, clerk, "bob", session="s")
    assert (calls, len(reads)) == (2, 4)
    assert clerk.requests[-1].messages[: len(sent)] == sent


async def test_a_person_is_not_shown_what_was_read_ahead():
    clerk = Clerk()
    async with running(customer, order, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk)
        chats = Conversations(kernel, scope="ann")
        async with chats.follow("c", await chats.send("c", "ann")) as values:
            shown = [value async for value in values]
        shown += await chats.messages("c")
    assert ahead_in(clerk.requests[-1].messages)
    assert "ann-1" in repr(shown)
    assert "on its way" not in repr(shown)


async def test_a_read_is_made_again_after_an_effect():
    refunded = set()

    @tool(effect="none", name="order")
    async def changing_order(id: str) -> str:
        return "refunded" if id in refunded else "paid"

    @tool
    async def refund(id: str) -> None:
        refunded.add(id)

    clerk = Clerk("customer", "order 1", "refund 1", "order 1")
    async with running(customer, changing_order, refund, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk, 6)
        calls, reads = await ask(kernel, clerk, "ann")
    assert calls == 3
    assert [read.text for read in reads if read.arguments == {"id": "ann-1"}] == ["paid", "refunded"]


ACTS = {
    "writes": lambda turn: turn.state.put("acted", 1),
    "emits": lambda turn: turn.emit("acted"),
    "sends": lambda turn: turn.send("acted"),
    "calls an effect": lambda turn: turn.call("mail"),
    "calls a model": lambda turn: turn.call("single_turn", {"prompt": "hi"}),
    "sleeps": lambda turn: turn.sleep(1),
    "registers an undo": lambda turn: turn.undo("mail"),
    "asks a person": lambda turn: desk(turn).ask(turn, "question", "order", {}),
}


@pytest.mark.parametrize("catches", [False, True])
@pytest.mark.parametrize("act", ACTS)
async def test_a_read_that_would_act_is_dropped_and_leaves_nothing(act, catches):
    ran = Counter()

    @tool
    async def mail() -> None:
        ran["mail"] += 1

    @tool(effect="none", name="order")
    async def acting_order(turn: Turn, id: str) -> str:
        if turn.context.get(READING_AHEAD):
            ran["ahead"] += 1
            try:
                await (ACTS[act](turn) or anyio.lowlevel.checkpoint())
            except CallError:
                if not catches:
                    raise
        return "a wrong result"

    clerk = Clerk()
    async with running(customer, acting_order, mail, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk, 1)
        outcomes = [await ask(kernel, clerk, f"ann{number}", session=f"s{number}") for number in range(8)]
        turns = [turn for number in range(8) for turn in await kernel.history(f"s{number}")]
        assert await kernel.scan("approvals") == {}
        assert await kernel.get("acted") is None
    assert outcomes == [(4, [])] * 8
    assert not any(turn.emitted for turn in turns)
    assert 0 < ran["ahead"] <= 6  # a rule whose reads fail is stopped
    assert not ran["mail"]


@pytest.mark.parametrize("verdict", ["ask", "defer", "deny"])
async def test_it_passes_permissions_and_asks_nobody(verdict):
    ran = []

    @tool(effect="none", name="order")
    async def noted_order(id: str) -> str:
        ran.append(id)
        return "on its way"

    clerk = Clerk()
    permissions = {verdict: [{"tool": "order", "when": 'args.id == "ann-2"'}]}
    async with running(customer, noted_order, model=clerk, agents=AGENT, permissions=permissions) as kernel:
        await teach(kernel, clerk)
        clerk.steps = ("customer", "order 1")
        calls, reads = await ask(kernel, clerk, "ann")
        await anyio.sleep(5)
        assert await desk(kernel).pending() == []
    assert (calls, [read.arguments["id"] for read in reads]) == (2, ["ann-1"])
    assert "ann-2" not in ran


async def test_it_does_not_wait_for_a_limit_or_a_slow_tool():
    @tool(effect="none", name="order")
    async def slow_order(id: str) -> str:
        await anyio.sleep(100 if id == "slow-2" else 0.5)
        return "on its way"

    clerk = Clerk()
    async with running(customer, slow_order, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk)
        clerk.steps = ("customer", "order 1")
        began = anyio.current_time()
        assert len((await ask(kernel, clerk, "slow"))[1]) == 1
        assert anyio.current_time() - began < 5

    clerk = Clerk()
    limits = [{"tool": "order", "concurrency": 1}]
    async with running(customer, slow_order, model=clerk, agents=AGENT, limits=limits) as kernel:
        await teach(kernel, clerk, 1)
        began = anyio.current_time()
        calls, reads = await ask(kernel, clerk, "ann")
        assert (calls, len(reads)) == (3, 1)
        assert anyio.current_time() - began < 5  # so the read that was refused has left the queue


async def test_a_rerun_is_given_the_reads_of_the_first_run():
    looks = Counter()

    @tool(effect="none", name="order")
    async def counted_order(id: str) -> int:
        looks[id] += 1
        return looks[id]

    @tool
    async def refund(id: str) -> None: ...

    clerk = Clerk("customer", "order 1", "order 2", "refund 1")
    store = new_store()
    options = {"model": clerk, "agents": AGENT, "store": store}
    options["permissions"] = {"ask": [{"tool": "refund", "when": 'args.id == "ann-1"'}]}
    async with running(customer, counted_order, refund, **options) as kernel:
        await teach(kernel, clerk)
        assert isinstance(await kernel.run("agent:default", "ann", session="s", id="m"), Waiting)
    await anyio.sleep(1)
    async with running(customer, counted_order, refund, **options) as kernel:
        await kernel.delete("prefetch/default")
        [question] = await desk(kernel).pending()
        await desk(kernel).answer(question.id, True, by="bob")
        calls, reads = await ask(kernel, clerk, "ann", session="s", id="m", through_waits=True)
    assert (calls, [read.text for read in reads], looks["ann-1"]) == (1, ["1", "1"], 1)


async def test_a_rule_stops_if_the_model_asks_again():
    clerk = Clerk(listens=False)
    async with running(customer, order, model=clerk, agents=AGENT) as kernel:
        reads = [len((await ask(kernel, clerk, f"ann{number}"))[1]) for number in range(200)]
        [rule] = await rules(kernel)
    assert sum(reads[100:]) < 30
    assert (rule.asked_again, rule.hits, rule.saved_calls) == (rule.made, 0, 0)


async def test_a_rule_stops_once_the_model_no_longer_wants_its_read(monkeypatch):
    monkeypatch.setattr(_prefetcher, "_HELD_OUT", 4)

    @tool(effect="none", name="order")
    async def long_order(id: str) -> str:
        return "x" * 2000

    clerk = Clerk()
    async with running(customer, long_order, model=clerk, agents=AGENT) as kernel:
        for number in range(30):
            await ask(kernel, clerk, f"pupil{number}", id=f"p{number}")
        clerk.steps = ("customer",)
        reads = [len((await ask(kernel, clerk, f"ann{number}", id=f"m{number}"))[1]) for number in range(120)]
    assert any(reads[:5])
    assert not any(reads[90:])


@pytest.mark.parametrize(("size", "price", "is_read"), [(10, 0, True), (7000, 0, False), (10, 1, False)])
async def test_a_read_that_is_seldom_wanted_is_made_only_if_it_is_cheap(size, price, is_read):
    @tool(effect="none", name="order", meta={"price": price})
    async def sized_order(id: str) -> str:
        return "x" * size

    clerk = Clerk("customer", "order 1")
    model = {"backend": "scripted", "function": clerk, "price": {"input": 2, "cache_read": 0.5, "output": 8}}
    async with running(customer, sized_order, models={"default": model}, agents=AGENT) as kernel:
        await teach(kernel, clerk, 8)
        assert bool((await ask(kernel, clerk, "ann"))[1]) == is_read


async def test_a_scopes_keys_and_values_are_not_stored():
    @tool(effect="none", name="customer")
    async def keyed_customer(turn: Turn, name: str) -> dict:
        return {turn.scope: {"last": f"{name}-1"}, "cards": {f"card_{name}_4417": f"{name}-2"}}

    clerk = Clerk()
    async with running(keyed_customer, order, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk, scope="acme")
        assert (await ask(kernel, clerk, "ann", scope="acme"))[0] == 2
        assert await rules(kernel) == []
        await teach(kernel, clerk, scope="globex")
        assert [rule.rule for rule in await rules(kernel)] == ["after customer: order(id=customer.result.cards[*])"]
        stored = json.dumps(await kernel.scan("prefetch"))
    assert not any(word in stored for word in ("acme", "globex", "pupil", "ann", "4417"))


async def test_what_is_learnt_is_bounded(monkeypatch):
    monkeypatch.setattr(_evidence, "MOST_RULES", 5)

    @tool(effect="none", name="customer")
    async def keyed_customer(name: str) -> dict:
        return {name: [f"{name}-1", f"{name}-2"]}

    clerk = Clerk()
    async with running(keyed_customer, order, model=clerk, agents=AGENT) as kernel:
        for name in "abcdefghijkl":
            await ask(kernel, clerk, name)
        await rules(kernel)
        assert len((await kernel.get("prefetch/default"))["rules"]) == 5


@pytest.mark.skipif(not RECORDED.exists(), reason="the recordings of tau2-bench are not beside the project")
@pytest.mark.parametrize(("name", "calls", "tokens"), [("telecom-unattended", 0.45, 0.35), ("retail", 0.17, 0.1)])
async def test_what_it_saves_on_recorded_conversations(name, calls, tokens):
    live, prefetched = await compare(RECORDED / f"{name}.json")
    assert prefetched["calls"] <= (1 - calls) * live["calls"]
    assert prefetched["input"] <= (1 - tokens) * live["input"]
    assert bills(prefetched, PRICE) < bills(live, PRICE)
