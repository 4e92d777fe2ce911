"""Pydantic AI's features, alone and under `durable()`."""

import asyncio

import anyio
import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    TextOutput,
    Tool,
    ToolReturn,
)
from pydantic_ai.capabilities import Hooks, ModelFallback, PrepareTools, ProcessHistory, RetryOnModelErrors
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.usage import UsageLimits
from quiesce_pydantic_ai import Durability

from tests.plugins.adapters import on_pydantic_ai as rig
from tests.plugins.adapters.differential import CARD, Case, CountingSuite, DifferentialSuite, Receipt, World, hosting
from tests.plugins.adapters.recorded import serving_chat


def agent(world, *more, model=None, **options):
    return Agent(model or rig.chat_model(world.url), tools=[*world.tools(), *more], **options)


def parallel_tools(world):
    return Case(agent(world, instructions=lambda: "Be brief.", system_prompt="You serve a shop."))


def typed_by_a_tool(world):
    return Case(agent(world, output_type=Receipt))


def typed_by_the_provider(world):
    return Case(agent(world, output_type=NativeOutput(Receipt)))


def approvals(world):
    pay = Tool(world.tools()[1], name="pay", requires_approval=True)
    return Case(agent(world, pay, output_type=[str, DeferredToolRequests]), 'find {} ; pay {"euros": 5}')


def a_tool_asks_for_a_retry(world):
    async def picky(euros: int) -> str:
        world.effects.append("picky")
        raise ModelRetry("too much")

    return Case(agent(world, picky), 'picky {"euros": 5} ; refund {"euros": "many"} ; find {}')


def a_timeout(world):
    async def hang() -> str:
        world.effects.append("hang")
        await anyio.sleep_forever()

    return Case(agent(world, Tool(hang, timeout=0.02)), "hang {} ; find {}", options={"effects": {"hang": "none"}})


def a_tool_s_error(world):
    async def broken() -> str:
        world.effects.append("broken")
        raise KeyError("x")

    return Case(agent(world, broken), "broken {}", fails_with="KeyError")


def a_validator_redacts(world):
    redacting = agent(world)
    redacting.output_validator(lambda text: text.replace("Done", "Over"))
    return Case(redacting, secret="Done")


def an_output_function(world):
    def censor(text: str) -> str:
        return "Censored."

    return Case(agent(world, output_type=TextOutput(censor)), secret="Done")


def a_hook_redacts_a_result(world):
    async def redact(ctx, *, call, tool_def, args, result):
        return result.replace(CARD, "a secret")

    return Case(agent(world, capabilities=[Hooks(after_tool_execute=redact)]), "card {} ; find {}", CARD)


def a_history_processor(world):
    return Case(agent(world, capabilities=[ProcessHistory(lambda messages: messages[-9:])]))


def fallback_on_an_outage(world):
    return Case(agent(world, model=FallbackModel(rig.chat_model(world.url, "down"), rig.chat_model(world.url))))


def fallback_on_a_refusal(world):
    def is_refused(response: ModelResponse) -> bool:
        return response.finish_reason == "content_filter"

    models = rig.chat_model(world.url, "gpt-4o-mini"), rig.chat_model(world.url)
    return Case(agent(world, model=FallbackModel(*models, fallback_on=is_refused)))


def usage_limits(world):
    options = {"run_options": {"usage_limits": UsageLimits(request_limit=2)}}
    return Case(agent(world), options=options, fails_with="UsageLimitExceeded")


def helper(world, **options):
    return Agent(rig.chat_model(world.url, "helper"), **options)


def delegation(world):
    async def ask(ctx: RunContext) -> str:
        return (await helper(world).run("why", usage=ctx.usage)).output

    return Case(agent(world, ask), "ask {} ; find {}")


def delegation_in_a_sync_tool(world):
    def ask() -> str:
        return asyncio.run(helper(world).run("why")).output

    return Case(agent(world, ask), "ask {} ; find {}")


def delegation_in_a_stream(world):
    async def ask() -> str:
        async with helper(world).run_stream("why") as result:
            return await result.get_output()

    return Case(agent(world, ask), "ask {} ; find {}")


def a_history_processor_s_agent(world):
    async def summarise(messages):
        await helper(world).run(f"Sum up {len(messages)}")
        await helper(world, capabilities=[Durability()]).run(f"Check {len(messages)}")
        return messages

    return Case(agent(world, capabilities=[ProcessHistory(summarise)]), secret="Helped")


def a_validator_s_agent(world):
    judged = agent(world)

    @judged.output_validator
    async def judge(text: str) -> str:
        await helper(world).run("Is it safe?")
        return text

    return Case(judged, secret="Helped")


def typed_by_the_prompt(world):
    return Case(agent(world, output_type=PromptedOutput(Receipt)))


def an_approval_that_a_tool_asks_for(world):
    async def pay(ctx: RunContext, euros: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        world.effects.append("pay")
        return "paid"

    return Case(agent(world, pay, output_type=[str, DeferredToolRequests]), 'pay {"euros": 5} ; find {}')


def toolsets(world):
    tools = FunctionToolset(world.tools()).prefixed("eu").filtered(lambda ctx, tool: tool.name != "eu_card")
    asking = tools.approval_required(lambda ctx, tool, args: "euros" in args)
    options = {"toolsets": [asking], "output_type": [str, DeferredToolRequests]}
    return Case(agent(world, **options), 'eu_find {} ; eu_refund {"euros": 5}')


def prepared_tools(world):
    return Case(agent(world, capabilities=[PrepareTools(lambda ctx, tools: tools[: ctx.run_step])]))


def a_rich_result(world):
    async def look() -> ToolReturn:
        return ToolReturn("seen", content="It is red.", metadata={"card": CARD})

    return Case(agent(world, look), "look {} ; find {}")


def an_error_hook(world):
    async def broken() -> str:
        world.effects.append("broken")
        raise KeyError("x")

    async def explain(ctx, *, call, tool_def, args, error):
        return f"a key is missing: {isinstance(error, KeyError)}"

    return Case(agent(world, broken, capabilities=[Hooks(tool_execute_error=explain)]), "broken {} ; find {}")


def fallback_by_a_capability(world):
    spare = rig.chat_model(world.url)
    falling = agent(world, model=rig.chat_model(world.url, "down"), capabilities=[ModelFallback(spare)])
    return Case(falling, options={"models": {"spare": spare}})


def model_retries(world):
    retrying = RetryOnModelErrors(max_attempts=2, initial_delay=0.01)
    failing = agent(world, model=rig.chat_model(world.url, "down"), capabilities=[retrying])
    return Case(failing, options={"retries": 0}, fails_with="503")


def a_limit_on_tool_calls(world):
    options = {"run_options": {"usage_limits": UsageLimits(tool_calls_limit=1)}}
    return Case(agent(world), options=options, fails_with="UsageLimitExceeded")


FEATURES = [
    parallel_tools,
    typed_by_a_tool,
    typed_by_the_provider,
    approvals,
    a_tool_asks_for_a_retry,
    a_timeout,
    a_tool_s_error,
    a_validator_redacts,
    an_output_function,
    a_hook_redacts_a_result,
    a_history_processor,
    fallback_on_an_outage,
    fallback_on_a_refusal,
    usage_limits,
    delegation,
    delegation_in_a_sync_tool,
    delegation_in_a_stream,
    a_history_processor_s_agent,
    a_validator_s_agent,
    typed_by_the_prompt,
    an_approval_that_a_tool_asks_for,
    toolsets,
    prepared_tools,
    a_rich_result,
    an_error_hook,
    fallback_by_a_capability,
    model_retries,
    a_limit_on_tool_calls,
]


@pytest.mark.parametrize("feature", FEATURES)
class TestFeatures(DifferentialSuite):
    rig = rig


class TestCounting(CountingSuite):
    rig = rig


async def test_each_reply_of_a_fallback_is_priced_by_the_model_that_gave_it():
    with serving_chat(world := World()) as world.url:
        async with hosting(rig, fallback_on_a_refusal(world)) as kernel:
            small, large = (each.amounts["cost"] for each in (await kernel.run("shop", "hi")).usage)
    assert 0 < 10 * small < large
