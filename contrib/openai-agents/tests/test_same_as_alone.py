"""The Agents SDK's features, alone and under `durable()`."""

import anyio
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
    tool_input_guardrail,
    tool_output_guardrail,
)
from quiesce_openai_agents import journalled

from tests.plugins.adapters import on_openai_agents as rig
from tests.plugins.adapters.differential import CARD, Case, CountingSuite, DifferentialSuite, Receipt


def agent(world, *more, name="shop", each=None, **options):
    tools = [function_tool(tool, **(each or {}).get(tool.__name__, {})) for tool in world.tools()]
    return Agent(name, model=rig.chat_model(world.url), tools=[*tools, *more], **options)


def parallel_tools(world):
    return Case(agent(world, instructions=lambda context, agent: f"You are {agent.name}."))


def typed_output(world):
    return Case(agent(world, output_type=Receipt))


def approvals(world):
    async def over_five(context, args, id):
        return args["euros"] > 5

    return Case(agent(world, each={"find": {"needs_approval": True}, "refund": {"needs_approval": over_five}}))


def approval_of_a_default(world):
    async def never(context, args, id):
        return False

    @function_tool(needs_approval=never, strict_mode=False)
    async def wire(receipt: Receipt, euros: int = 500) -> str:
        world.effects.append(f"wire {euros}")
        return "wired"

    return Case(agent(world, wire), 'wire {"receipt": {"euros": 1}}')


def approval_with_a_timeout(world):
    @function_tool
    async def slow() -> str:
        await anyio.sleep(0.3)
        return "slow"

    each = {"refund": {"needs_approval": True, "timeout": 0.1}}
    return Case(agent(world, slow, each=each), 'refund {"euros": 5} & slow {}')


def a_timeout(world):
    @function_tool(timeout=0.02)
    async def hang() -> str:
        world.effects.append("hang")
        await anyio.sleep_forever()

    return Case(agent(world, hang), "hang {} ; find {}", options={"effects": {"hang": "none"}})


def a_tool_s_error(world):
    @function_tool(failure_error_function=lambda context, error: f"failed: {error.args}")
    async def broken() -> str:
        world.effects.append("broken")
        raise KeyError("x")

    return Case(agent(world, broken), "broken {} ; find {}", options={"effects": {"broken": "none"}})


def a_hand_off(world):
    passing = handoff(agent(world, name="billing"), on_handoff=lambda context: world.effects.append("handed"))
    return Case(agent(world, handoffs=[passing]), 'transfer_to_billing {} ; refund {"euros": 5}')


def an_agent_as_a_tool(world):
    inner = journalled(agent(world, name="inner")).as_tool("ask", "Asks.")
    return Case(agent(world, inner), 'ask {"input": "find {}"} ; find {}', options={"effects": {"ask": "none"}})


def stop_on_the_first_tool(world):
    return Case(agent(world, tool_use_behavior="stop_on_first_tool"), "find {}")


def an_input_guardrail(world):
    @input_guardrail(run_in_parallel=False)
    def never(context, agent, items):
        return GuardrailFunctionOutput(None, True)

    return Case(agent(world, input_guardrails=[never]), fails_with="has tripped")


def an_output_guardrail(world):
    @output_guardrail
    def clean(context, agent, text):
        return GuardrailFunctionOutput(None, "Done" in text)

    return Case(agent(world, output_guardrails=[clean]), secret="Done", fails_with="has tripped")


def tool_guardrails(world):
    @tool_input_guardrail
    def no_refund(data):
        return ToolGuardrailFunctionOutput.reject_content("no refunds")

    @tool_output_guardrail
    def no_card(data):
        return ToolGuardrailFunctionOutput.reject_content("redacted")

    each = {"card": {"tool_output_guardrails": [no_card]}, "refund": {"tool_input_guardrails": [no_refund]}}
    return Case(agent(world, each=each), 'card {} ; refund {"euros": 5}', CARD)


def max_turns(world):
    return Case(agent(world), options={"run_options": {"max_turns": 1}}, fails_with="MaxTurnsExceeded")


FEATURES = [
    *(parallel_tools, typed_output, approvals, approval_of_a_default, approval_with_a_timeout, a_timeout),
    *(a_tool_s_error, a_hand_off, an_agent_as_a_tool, stop_on_the_first_tool, an_input_guardrail, an_output_guardrail),
    *(tool_guardrails, max_turns),
]


@pytest.mark.parametrize("feature", FEATURES)
class TestFeatures(DifferentialSuite):
    rig = rig


class TestCounting(CountingSuite):
    rig = rig
