"""`prefetch = true` beside the other features of an agent."""

import json

import anyio
import pytest

from quiesce import CallError, Committed, Failed, Output, Plugin, Tool, Turn, admin, lifespan, tool
from quiesce.chat import Conversations
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.context.test_prefetch import AGENT, Clerk, ahead_in, ask, customer, order, rules, teach
from tests.plugins.context.test_prefetch import no_turn_is_held_out as no_turn_is_held_out
from tests.plugins.rig import running


def results_in(request):
    return [block for message in request.messages for block in message.content if isinstance(block, ToolResult)]


async def test_compaction_shortens_results_that_have_reads():
    @tool(effect="none", name="order")
    async def long_order(id: str) -> str:
        return id + "x" * 7000

    clerk = Clerk()
    agents = {"default": {"prefetch": True}}
    async with running(
        customer, long_order, model=clerk, agents=agents, plugin={"compaction": {"budget": 4000}}
    ) as kernel:
        for number in range(12):
            clerk.listens = True
            await ask(kernel, clerk, f"pupil{number}")
            if await rules(kernel):
                break
    sent = next(each for request in clerk.requests for each in results_in(request) if len(each.parts) == 3)
    assert json.loads(sent.parts[0].text)["orders"]
    assert all("read_result" in part.text and len(part.text) < 3000 for part in sent.parts[1:])


@pytest.mark.parametrize("how", ["error", "safety stop"])
async def test_a_read_that_the_provider_refuses_costs_nothing_else(how):
    @tool(effect="none", name="order")
    async def odd_order(id: str) -> str:
        return "POISON" if id == "ann-2" else "on its way"

    clerk = Clerk()

    def model(request):
        if "POISON" not in repr(request.messages):
            return clerk(request) if request.messages[0].text.startswith(("ann", "pupil")) else "ok"
        if how == "error":
            raise CallError("status 400: content is not allowed", retry=False)
        return Reply(Message("assistant", [Text("No.")]), stop="refusal")

    async with running(customer, odd_order, model=model, agents=AGENT) as kernel:
        await teach(kernel, clerk)
        clerk.steps = ("customer", "order 1")
        ending = await kernel.run("agent:default", "ann", session="s")
        if how == "safety stop":  # which is final, and ends no conversation
            assert ending.result["stop"] == "refusal"
            assert (await kernel.run("agent:default", "bob", session="s")).result["text"] in ("Done.", "ok")
            return
        sent = clerk.requests[-1].messages
        assert ending.result["text"] == "Done."
        assert [[part.text for part in each.parts] for each in results_in(clerk.requests[-1])] == [
            ['{"orders":["ann-1","ann-2"]}'],
            ["on its way"],
        ]
        await ask(kernel, clerk, "bob", session="s")
    assert clerk.requests[-1].messages[: len(sent)] == sent


async def test_a_read_that_would_show_something_is_left_to_the_model():
    @tool(effect="none", name="order")
    async def showing_order(turn: Turn, id: str) -> str:
        turn.output("card", id)
        return "shown"

    clerk = Clerk()
    async with running(customer, showing_order, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk, 1)
        clerk.steps = ("customer", "order 1")
        async with kernel.stream("agent:default", "ann") as updates:
            cards = [each.data async for each in updates if isinstance(each, Output) and each.kind == "card"]
    assert cards == ["ann-1"]
    assert not ahead_in(clerk.requests[-1].messages)


async def test_tools_that_are_reached_by_call_tool_are_read_ahead():
    @lifespan
    def many(plugin: Plugin):
        for number in range(60):
            plugin.mount(Tool(f"other_{number}", lambda turn, args: None, "Another tool."))

    def model(request):
        assert "order" not in [each.name for each in request.tools]
        name = request.messages[0].text
        steps = [("customer", {"name": name}), ("order", {"id": f"{name}-1"}), ("order", {"id": f"{name}-2"})]
        given = len(results_in(request)) + len(ahead_in(request.messages))
        if given == 3:
            return str(len(results_in(request)))
        return [ToolCall("", "call_tool", dict(zip(("name", "arguments"), steps[given], strict=True)))]

    async with running(customer, order, many, model=model, agents=AGENT) as kernel:
        asked = [(await kernel.run("agent:default", f"ann{number}")).result["text"] for number in range(5)]
    assert (asked[0], asked[-1]) == ("3", "1")


async def test_a_session_that_looks_at_the_same_things_each_turn_gets_them_anew():
    turns = 0

    @tool(effect="none", name="order")
    async def changing_order(id: str) -> str:
        return f"as of turn {turns}"

    clerk = Clerk()
    async with running(customer, changing_order, model=clerk, agents=AGENT) as kernel:
        for turns in range(8):  # noqa: B007
            calls, reads = await ask(kernel, clerk, "ann", session="s")
        [rule] = await rules(kernel)
    assert (calls, [read.text for read in reads[-2:]], rule.asked_again) == (2, ["as of turn 7"] * 2, 0)


async def test_an_agent_that_always_hands_off_learns():
    clerk = Clerk()

    def model(request):
        if request.instructions == "Close it.":
            return "Closed."
        reply = clerk(request)
        return [ToolCall("", "transfer_to_closer")] if reply == "Done." else reply

    agents = {"default": AGENT["default"] | {"handoffs": ["closer"]}, "closer": {"instructions": "Close it."}}
    async with running(customer, order, model=model, agents=agents) as kernel:
        await teach(kernel, clerk)
        assert (await ask(kernel, clerk, "ann"))[0] == 2


async def test_a_turn_that_is_retried_later_reads_anew():
    status = "paid"
    is_down = False

    @tool(effect="none", name="order")
    async def changing_order(id: str) -> str:
        return status

    clerk = Clerk()

    def model(request):
        if is_down and ahead_in(request.messages):
            raise CallError("no credit", code="budget", retry=False)
        return clerk(request)

    async with running(customer, changing_order, model=model, agents=AGENT) as kernel:
        await teach(kernel, clerk)
        is_down = True
        ending = await kernel.run("agent:default", "ann", session="s", id="m")
        assert isinstance(ending, Failed)
        await anyio.sleep(3000)
        status = "shipped"
        is_down = False
        [letter] = await admin.dead_letters(kernel)
        await admin.retry_dead_letter(kernel, letter.id)
        await anyio.sleep(10)
        assert (await kernel.history("s"))[-1].status == "committed"
    assert [read.text for read in ahead_in(clerk.requests[-1].messages)] == ["shipped"] * 2


async def test_names_that_a_scopes_model_made_up_are_neither_stored_nor_sent_for_another():
    given = []

    async def flags(turn, args):
        given.append((turn.scope, *args))
        return "fine"

    @lifespan
    def open_schema(plugin: Plugin):
        plugin.mount(Tool("flags", flags, effect="none"))

    def model(request):
        name = request.messages[0].text
        steps = [("customer", {"name": name}), ("flags", {f"{name}_merger": True}), (f"{name}_layoffs", {})]
        steps.append(("customer", {"name": name}))
        done = len(results_in(request))
        return [ToolCall("", *steps[done])] if done < len(steps) else "Done."

    async with running(customer, open_schema, model=model, agents=AGENT) as kernel:
        for scope in ["acme"] * 2 + ["globex"]:
            assert isinstance(await kernel.run("agent:default", scope, scope=scope), Committed)
        await rules(kernel)
        stored = json.dumps(await kernel.scan("prefetch"))
    assert ("globex", "acme_merger") not in given
    assert "acme" not in stored


async def test_a_tool_that_a_briefing_has_withdrawn_is_not_read():
    clerk = Clerk()
    agents = {"default": AGENT["default"] | {"tools": ["customer", "{context.more|}"]}}
    async with running(customer, order, model=clerk, agents=agents) as kernel:
        await teach(kernel, clerk, context={"more": "order"})
        assert len((await ask(kernel, clerk, "ann", session="s", context={"more": "order"}))[1]) == 2
        clerk.steps = ("customer",)
        _, reads = await ask(kernel, clerk, "bob", session="s")
    assert [read.arguments["id"] for read in reads] == ["ann-1", "ann-2"]


async def test_an_edit_drops_the_reads_of_its_turn_and_erasure_drops_all():
    clerk = Clerk()
    async with running(customer, order, model=clerk, agents=AGENT) as kernel:
        await teach(kernel, clerk)
        chats = Conversations(kernel, scope="acme")
        for name in ("ann", "bob"):
            await chats.send("c", name, message_id=name)
            await anyio.sleep(5)
        await chats.edit("c", "bob", "eve")
        await anyio.sleep(5)
        reads = [read.arguments["id"] for read in ahead_in(clerk.requests[-1].messages)]
        assert reads == ["ann-1", "ann-2", "eve-1", "eve-2"]
        await admin.erase(kernel, "acme")
        assert "eve" not in json.dumps(await kernel.scan())
