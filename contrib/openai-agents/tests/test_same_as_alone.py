"""The Agents SDK's features, alone and under `durable()`."""

import anyio
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    ModelRetrySettings,
    ModelSettings,
    ModelTracing,
    RunConfig,
    RunHooks,
    Runner,
    StopAtTools,
    ToolGuardrailFunctionOutput,
    WebSearchTool,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStreamableHttp
from quiesce_openai_agents import journalled

from quiesce import PluginError
from tests.plugins.adapters import on_openai_agents as rig
from tests.plugins.adapters.differential import (
    CARD,
    SHIPPING,
    Case,
    Features,
    Receipt,
    SameAsAloneSuite,
    hosting,
)
from tests.plugins.adapters.differential import world as world

feature = Features()


def agent(world, *more, name="shop", each=None, **options):
    tools = [function_tool(tool, **(each or {}).get(tool.__name__, {})) for tool in world.tools()]
    return Agent(name, model=rig.chat_model(world.url), tools=[*tools, *more], **options)


@feature
def parallel_tools(world):
    return Case(agent(world, instructions=lambda context, agent: f"You are {agent.name}."))


@feature
def typed_output(world):
    return Case(agent(world, output_type=Receipt))


@feature
def approvals(world):
    async def over_five(context, args, id):
        return args["euros"] > 5

    return Case(agent(world, each={"find": {"needs_approval": True}, "refund": {"needs_approval": over_five}}))


@feature
def approval_of_a_default(world):
    async def never(context, args, id):
        return False

    @function_tool(needs_approval=never, strict_mode=False)
    async def wire(receipt: Receipt, euros: int = 500) -> str:
        world.effects.append(f"wire {euros}")
        return "wired"

    return Case(agent(world, wire), 'wire {"receipt": {"euros": 1}}')


@feature
def approval_with_a_timeout(world):
    @function_tool
    async def slow() -> str:
        await anyio.sleep(0.3)
        return "slow"

    each = {"refund": {"needs_approval": True, "timeout": 0.1}}
    return Case(agent(world, slow, each=each), 'refund {"euros": 5} & slow {}')


@feature
def a_timeout(world):
    @function_tool(timeout=0.02)
    async def hang() -> str:
        world.effects.append("hang")
        await anyio.sleep_forever()

    return Case(agent(world, hang), "hang {} ; find {}", options={"effects": {"hang": "none"}})


@feature
def a_tool_s_error(world):
    @function_tool(failure_error_function=lambda context, error: f"failed: {error.args}")
    async def broken() -> str:
        world.effects.append("broken")
        raise KeyError("x")

    return Case(agent(world, broken), "broken {} ; find {}", options={"effects": {"broken": "none"}})


@feature
def a_hand_off(world):
    passing = handoff(agent(world, name="billing"), on_handoff=lambda context: world.effects.append("handed"))
    return Case(agent(world, handoffs=[passing]), 'transfer_to_billing {} ; refund {"euros": 5}')


@feature
def an_agent_as_a_tool(world):
    inner = journalled(agent(world, name="inner")).as_tool("ask", "Asks.")
    return Case(agent(world, inner), 'ask {"input": "find {}"} ; find {}', options={"effects": {"ask": "none"}})


@feature
def stop_on_the_first_tool(world):
    return Case(agent(world, tool_use_behavior="stop_on_first_tool"), "find {}")


@feature
def an_input_guardrail(world):
    @input_guardrail(run_in_parallel=False)
    def never(context, agent, items):
        return GuardrailFunctionOutput(None, True)

    return Case(agent(world, input_guardrails=[never]), fails_with="has tripped")


@feature
def an_output_guardrail(world):
    @output_guardrail
    def clean(context, agent, text):
        return GuardrailFunctionOutput(None, "Done" in text)

    return Case(agent(world, output_guardrails=[clean]), secret="Done", fails_with="has tripped")


@feature
def tool_guardrails(world):
    @tool_input_guardrail
    def no_refund(data):
        return ToolGuardrailFunctionOutput.reject_content("no refunds")

    @tool_output_guardrail
    def no_card(data):
        return ToolGuardrailFunctionOutput.reject_content("redacted")

    each = {"card": {"tool_output_guardrails": [no_card]}, "refund": {"tool_input_guardrails": [no_refund]}}
    return Case(agent(world, each=each), 'card {} ; refund {"euros": 5}', CARD)


@feature
def max_turns(world):
    return Case(agent(world), options={"run_options": {"max_turns": 1}}, fails_with="MaxTurnsExceeded")


def helper(world):
    return Agent("helper", model=rig.chat_model(world.url, "helper"))


@feature
def a_guardrail_s_agent(world):
    @input_guardrail(run_in_parallel=False)
    async def judge(context, agent, items):
        return GuardrailFunctionOutput((await Runner.run(helper(world), "Is it safe?")).final_output, False)

    return Case(agent(world, input_guardrails=[judge]), secret="Helped")


@feature
def a_tool_guardrail_s_agent(world):
    @tool_input_guardrail
    async def judge(data):
        await Runner.run(journalled(helper(world)), "Is it safe?")
        return ToolGuardrailFunctionOutput.allow()

    return Case(agent(world, each={"find": {"tool_input_guardrails": [judge]}}), secret="Helped")


@feature
def a_plain_agent_as_a_tool(world):
    return Case(agent(world, helper(world).as_tool("ask", "Asks.")), 'ask {"input": "why"} ; find {}')


@feature
def a_streamed_agent_as_a_tool(world):
    inner = helper(world).clone(model_settings=ModelSettings(include_usage=True))
    asking = inner.as_tool("ask", "Asks.", on_stream=lambda event: None)
    return Case(agent(world, asking), 'ask {"input": "why"} ; find {}')


@feature
def an_agent_in_a_sync_tool(world):
    @function_tool
    def ask() -> str:
        return Runner.run_sync(helper(world), "why").final_output

    return Case(agent(world, ask), "ask {} ; find {}")


@feature
def a_hand_off_with_input_and_a_filter(world):
    passing = handoff(
        helper(world),
        input_type=Receipt,
        on_handoff=lambda context, receipt: world.effects.append(f"handed {receipt.euros}"),
        input_filter=remove_all_tools,
    )
    return Case(agent(world, handoffs=[passing]), 'find {} ; transfer_to_helper {"euros": 5}')


@feature
def nested_hand_off_history(world):
    options = {"run_options": {"run_config": RunConfig(nest_handoff_history=True)}}
    return Case(agent(world, handoffs=[helper(world)]), "find {} ; transfer_to_helper {}", options=options)


@feature
def stop_at_a_tool(world):
    return Case(agent(world, tool_use_behavior=StopAtTools(stop_at_tool_names=["refund"])))


@feature
def a_disabled_tool(world):
    return Case(agent(world, each={"card": {"is_enabled": lambda context, agent: False}}))


@feature
def an_input_filter(world):
    def redact(data):
        data.model_data.input = [{"role": "user", "content": "Mine is a secret"}]
        return data.model_data

    options = {"run_options": {"run_config": RunConfig(call_model_input_filter=redact)}}
    return Case(agent(world), f"Mine is {CARD}", options=options)


@feature
def an_error_handler(world):
    options = {"run_options": {"max_turns": 1, "error_handlers": {"max_turns": lambda data: "Too long."}}}
    return Case(agent(world), options=options)


@feature
def model_retries(world):
    retry = ModelRetrySettings(
        max_retries=1, backoff={"initial_delay": 0.01}, policy=lambda context: context.normalized.status_code == 503
    )
    failing = agent(world, model_settings=ModelSettings(retry=retry)).clone(model=rig.chat_model(world.url, "down"))
    return Case(failing, options={"retries": 0}, fails_with="503")


@feature
def a_hook_that_raises(world):
    class Hooks(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            if tool.name == "refund":
                raise PermissionError("no refunds")

    return Case(agent(world), options={"run_options": {"hooks": Hooks()}}, fails_with="no refunds")


@feature
def one_tool_at_a_time(world):
    config = RunConfig(tool_execution={"max_function_tool_concurrency": 1})
    return Case(
        agent(world, each={"refund": {"needs_approval": True}}), options={"run_options": {"run_config": config}}
    )


@feature
def bad_arguments(world):
    return Case(agent(world), 'refund {"euros": "many"} ; find {}')


@feature
def a_model_by_itself(world):
    @function_tool
    async def ask() -> str:
        options = dict.fromkeys(["previous_response_id", "conversation_id", "prompt"])
        model = rig.chat_model(world.url, "helper")
        reply = await model.get_response(None, "why", ModelSettings(), [], None, [], ModelTracing.DISABLED, **options)
        return reply.output[0].content[0].text

    return Case(agent(world, ask), "ask {} ; find {}")


@feature
async def mcp_tools(world):
    server = MCPServerStreamableHttp({"url": f"{world.url}/mcp"}, require_approval="always")
    return Case(agent(world, mcp_servers=[await world.stack.enter_async_context(server)]), SHIPPING)


@feature
def the_provider_s_own_tool(world):
    return Case(agent(world, WebSearchTool()).clone(model=rig.responses_model(world.url, "gpt-5")))


@feature
def compaction_within_a_reply(world):
    settings = ModelSettings(context_management=[{"type": "compaction", "compact_threshold": 1000}])
    return Case(agent(world, model_settings=settings).clone(model=rig.responses_model(world.url, "gpt-5")))


class TestSameAsAlone(SameAsAloneSuite):
    rig = rig
    features = feature
    lasting = (the_provider_s_own_tool, compaction_within_a_reply, parallel_tools)


async def test_a_private_name_that_the_sdk_has_lost_is_an_error_at_loading(world, monkeypatch):
    passing = handoff(helper(world))
    monkeypatch.delattr(type(passing), "_agent_ref")
    vars(passing).pop("_agent_ref")
    with pytest.raises(PluginError, match=r"this version of agents has no Handoff\._agent_ref"):
        async with hosting(rig, Case(agent(world, handoffs=[passing]))):
            pass
