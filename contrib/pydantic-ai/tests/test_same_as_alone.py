"""Pydantic AI's features, alone and under `durable()`."""

import anyio
import pytest
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, NativeOutput, TextOutput, Tool
from pydantic_ai.capabilities import Hooks, ProcessHistory
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.usage import UsageLimits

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


FEATURES = [
    *(parallel_tools, typed_by_a_tool, typed_by_the_provider, approvals, a_tool_asks_for_a_retry, a_timeout),
    *(a_tool_s_error, a_validator_redacts, an_output_function, a_hook_redacts_a_result, a_history_processor),
    *(fallback_on_an_outage, fallback_on_a_refusal, usage_limits),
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
