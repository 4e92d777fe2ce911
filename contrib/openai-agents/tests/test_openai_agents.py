"""The suite that all adapters share, and what only the OpenAI Agents SDK has. The models are scripted."""

import logging
import sys

import anyio
import pytest
from agents import (
    AgentHooks,
    GuardrailFunctionOutput,
    LocalShellTool,
    ModelProvider,
    RunConfig,
    Runner,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.mcp import MCPServerStdio
from quiesce_openai_agents import journalled

from quiesce import CallError, PluginError
from quiesce.chat import Conversations
from quiesce.contracts.messages import ToolCall
from tests.plugins.adapters import on_openai_agents as rig
from tests.plugins.adapters.suite import ASK, AdapterSuite, Receipt, Shop


class TestSuite(AdapterSuite):
    rig = rig


@pytest.fixture
def shop():
    return Shop(rig)


@pytest.mark.parametrize("stay", [True, False])
async def test_a_hand_off_calls_back_once_and_lasts(shop, stay):
    billing = shop.agent(name="billing", instructions="Bill.")
    transfer = handoff(billing, on_handoff=lambda context: shop.done.append("paged"))
    billing.handoffs.append(first := rig.agent(shop.reply, [], handoffs=[transfer]))
    async with shop.running(first, config=ASK, stay=stay) as kernel:
        await shop.say('transfer_to_billing {} ; refund {"euros": 5}')
        assert (await shop.answer(True)).result["agent"] == "billing"
        await shop.text("hello")
        assert shop.requests[-1][2] == ("Bill." if stay else "Be brief.")
        await shop.text("transfer_to_shop {}" if stay else "bye")
        chats = Conversations(kernel)
        await chats.adopt("s")
        answer = (await chats.messages("s"))[1]
    assert shop.done == ["paged", 5] and shop.requests[-1][2] == "Be brief."
    assert [(step.agent, step.text[:4]) for step in answer.steps][1:] == [("billing", "One "), ("billing", "Done")]


async def test_an_input_guardrail_runs_first_and_once_and_holds_after_a_hand_off(shop):
    judge = Shop(rig)
    checker = journalled(judge.agent())

    @input_guardrail
    async def on_topic(context, agent, items):
        verdict = (await Runner.run(checker, items[-1]["content"][:5])).final_output
        return GuardrailFunctionOutput(verdict, "poem" in verdict)

    first = rig.agent(shop.reply, [], handoffs=[shop.agent(name="billing")], input_guardrails=[on_topic])
    async with shop.running(first, config=ASK) as kernel:
        await shop.say('transfer_to_billing {} ; refund {"euros": 5}')
        await shop.answer(True)
        assert (len(judge.requests), len((await kernel.history("s"))[0].usage)) == (1, 4)
        assert (await shop.say("poem")).error == 'the guardrail "on_topic" has tripped'
        await shop.text("hello")
    assert len(shop.requests) == 4 and "poem" not in str(shop.heard())


async def test_an_output_guardrail_takes_the_reply_back(shop):
    @output_guardrail
    def clean(context, agent, text):
        return GuardrailFunctionOutput(None, text == "You said darn")

    async with shop.running(shop.agent(output_guardrails=[clean])) as kernel:
        chats = Conversations(kernel)
        await chats.send("s", "darn", agent="shop")
        await chats.send("s", "hello")
        await kernel.idle()
        answer = (await chats.messages("s"))[1]
    assert (answer.status, answer.text) == ("failed", "") and shop.heard() == ["darnhello"]


async def test_the_model_hears_the_same_of_a_result_that_the_journal_gives(shop):
    async def receipt() -> Receipt:
        return Receipt(euros=3)

    async def table() -> dict:
        return {"a": [1, None]}

    async def broken() -> str:
        shop.done.append("broken")
        raise KeyError("x")

    prompt = 'receipt {} & table {} & broken {} ; refund {"euros": 5}'
    async with shop.running(agent := shop.agent(receipt, table, broken), config=ASK, effects={"broken": "none"}):
        await shop.say(prompt)
        text = (await shop.answer(True)).result["text"]
    assert shop.done == ["broken", 5] and text == await rig.run_plainly(agent, prompt)


async def test_a_function_decides_which_calls_need_approval(shop):
    async def is_large(context, args, call_id):
        return args["euros"] > 100

    @function_tool(needs_approval=is_large)
    async def pay(euros: int) -> str:
        return "paid"

    async with shop.running(shop.agent(pay)):
        assert await shop.text('pay {"euros": 1}') == "Done: paid"
        await shop.say('pay {"euros": "500"}')
        assert "denied" in (await shop.answer(False)).result["text"]


async def test_a_named_model_comes_from_the_run_s_provider_also_in_an_agent_that_is_a_tool(shop):
    class Provider(ModelProvider):
        def get_model(self, name):
            return rig.Scripted(shop.reply)

    expert = shop.agent().clone(model="small").as_tool("expert", "Knows more.")
    options = {"run_config": RunConfig(model_provider=Provider())}
    async with shop.running(shop.agent(expert).clone(model="large"), run_options=options) as kernel:
        assert await shop.text('expert {"input": "why"}') == "Done: You said why"
        assert len((await kernel.history("s"))[0].usage) == 3


async def test_a_tool_may_give_the_answer(shop):
    async with shop.running(shop.agent(tool_use_behavior="stop_on_first_tool")):
        assert [await shop.text("find {}"), await shop.text("hello")] == ["found", "You said hello"]


async def test_the_tools_of_an_mcp_server_are_journalled(shop, tmp_path):
    (server := tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\n\nserver, made = MCPServer('counter'), []\n\n\n@server.tool()\n"
        "def count() -> str:\n    made.append(1)\n    return f'call {len(made)}'\n\n\nserver.run()\n"
    )
    async with (
        MCPServerStdio({"command": sys.executable, "args": [str(server)]}, client_session_timeout_seconds=60) as mcp,
        shop.running(shop.agent(mcp_servers=[mcp]), config=ASK),
    ):
        await shop.say('count {} ; refund {"euros": 5} ; count {}')
        text = (await shop.answer(True)).result["text"]
    assert "call 1" in text and "call 2" in text and "call 3" not in text


async def test_what_cannot_be_durable_is_refused_or_named_at_loading(shop, caplog):
    billing = shop.agent(name="billing")
    billing.tools.append(LocalShellTool(lambda request: ""))
    with pytest.raises(PluginError, match='"billing" has a LocalShellTool'):
        async with shop.running(shop.agent(handoffs=[billing])):
            pass
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        async with shop.running(shop.agent(hooks=AgentHooks()), run_options={"max_turns": 1}):
            assert "MaxTurnsExceeded" in (await shop.say("find {}")).error
    assert 'the hooks of "shop" run again' in caplog.messages[0] and len(shop.requests) == 1


async def test_a_call_s_id_that_comes_twice_costs_the_model_no_result(shop):
    def with_one_id(*request):
        reply = shop.reply(*request)
        return reply if isinstance(reply, str) else [ToolCall("same", reply[1].name, reply[1].arguments)]

    async with shop.running(rig.agent(with_one_id, shop.agent().tools)):
        assert await shop.text('find {} ; refund {"euros": 5}') == "Done: found | paid 5"


async def test_an_agent_that_is_a_tool_can_wait_for_an_approval(shop):
    inner = Shop(rig)
    expert = journalled(inner.agent(approval="refund")).as_tool("expert", "Knows more.")
    async with shop.running(shop.agent(expert), effects={"expert": "none"}):
        await shop.say(r'expert {"input": "find {}\u0020; refund {\"euros\": 9}"}')
        assert (await shop.answer(True)).result["text"] == "Done: Done: found | paid 9"
    assert (inner.done, len(inner.requests)) == (["find", 9], 3)


@pytest.mark.parametrize("wrap", [handoff, lambda agent: agent], ids=["handoff()", "an agent"])
async def test_a_hand_off_that_is_denied_fails_the_turn(shop, wrap):
    first = rig.agent(shop.reply, [], handoffs=[wrap(shop.agent(name="billing"))])
    async with shop.running(first, config={"permissions": {"deny": ["transfer_to_billing"]}}):
        assert "denied" in (await shop.say("transfer_to_billing {}")).error and len(shop.requests) == 1


async def test_a_timeout_leaves_the_outcome_unknown_and_a_call_error_does_not(shop):
    @function_tool(timeout=0.02)
    async def hang() -> str:
        await anyio.sleep_forever()

    async def decline() -> str:
        raise CallError("declined")

    async with shop.running(shop.agent(hang, decline)):
        timed_out, declined = (await shop.text("hang {} ; decline {}")).split(" | ")
    assert "timed out after 0.02 seconds, outcome unknown" in timed_out
    assert "outcome unknown" not in declined
