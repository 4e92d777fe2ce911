"""LangChain's features, alone and under `durable()`."""

import httpx2
import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as theirs
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import tool
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from quiesce_langchain import Durability
from quiesce_langchain._middleware import _amounts

from quiesce import Output
from tests.plugins.adapters import on_langchain as rig
from tests.plugins.adapters.differential import CARD, Case, CountingSuite, DifferentialSuite, Receipt, World, hosting
from tests.plugins.adapters.recorded import serving_chat


def agent(world, *middleware, model="gpt-4o", more=(), **options):
    options |= {"middleware": [*middleware, Durability()], "checkpointer": InMemorySaver()}
    return create_agent(rig.chat_model(world.url, model), [*world.tools(), *more], **options)


def parallel_tools(world):
    return Case(agent(world, system_prompt="Be brief."))


def typed_by_a_tool(world):
    return Case(agent(world, response_format=ToolStrategy(Receipt)))


def typed_by_the_provider(world):
    return Case(agent(world, response_format=ProviderStrategy(Receipt)), "hi")


def approvals(world):
    return Case(agent(world, theirs.HumanInTheLoopMiddleware({"refund": True})))


def dynamic_prompt(world):
    return Case(agent(world, theirs.dynamic_prompt(lambda request: f"{len(request.messages)} messages.")))


def return_direct(world):
    return Case(agent(world, more=[tool("direct", return_direct=True)(world.tools()[0])]), "direct {}")


def model_fallback(world):
    return Case(agent(world, theirs.ModelFallbackMiddleware(rig.chat_model(world.url, "gpt-4o")), model="down"))


def call_limits(world):
    return Case(agent(world, theirs.ToolCallLimitMiddleware(run_limit=2), theirs.ModelCallLimitMiddleware(run_limit=2)))


def pii_in_a_prompt(world):
    return Case(agent(world, theirs.PIIMiddleware("credit_card")), f"Mine is {CARD}", CARD)


def pii_in_a_result(world):
    pii = theirs.PIIMiddleware("credit_card", apply_to_tool_results=True)
    return Case(agent(world, pii), 'card {} ; refund {"euros": 5}', CARD)


def pii_in_a_reply(world):
    pii = theirs.PIIMiddleware("word", detector="Done", apply_to_input=False, apply_to_output=True)
    return Case(agent(world, pii), secret="Done")


def pii_blocked(world):
    pii = theirs.PIIMiddleware("credit_card", strategy="block", apply_to_tool_results=True)
    return Case(agent(world, pii), "card {}", CARD, fails_with="PIIDetectionError")


def a_wrapper_redacts(world):
    @theirs.wrap_model_call
    async def censor(request, handler):
        [reply] = (await handler(request)).result
        return reply if reply.tool_calls else AIMessage("Censored.")

    return Case(agent(world, censor), secret="Done")


def a_tool_s_http_error(world):
    async def fetch() -> str:
        """Fetch."""
        world.effects.append("fetch")
        request = httpx2.Request("GET", "http://shop.test/a")
        httpx2.Response(404, request=request, json={"why": "gone"}, headers={"retry-after": "3"}).raise_for_status()

    @theirs.wrap_tool_call
    async def explain(request, handler):
        try:
            return await handler(request)
        except httpx2.HTTPStatusError as error:
            said = f"{error.response.status_code} {error.response.json()} {error.response.headers['Retry-After']}"
            return ToolMessage(f"{said} {error.request.url.path}", tool_call_id=request.tool_call["id"])

    asking = theirs.HumanInTheLoopMiddleware({"refund": True})
    return Case(agent(world, explain, asking, more=[fetch]), 'fetch {} ; refund {"euros": 5}')


a_tool_s_http_error.differs_after_a_kill = (
    "an exception's type and attributes are saved only with the next effect or wait"
)

FEATURES = [
    *(parallel_tools, typed_by_a_tool, typed_by_the_provider, approvals, dynamic_prompt, return_direct, model_fallback),
    *(
        call_limits,
        pii_in_a_prompt,
        pii_in_a_result,
        pii_in_a_reply,
        pii_blocked,
        a_wrapper_redacts,
        a_tool_s_http_error,
    ),
]


@pytest.mark.parametrize("feature", FEATURES)
class TestFeatures(DifferentialSuite):
    rig = rig


class TestCounting(CountingSuite):
    rig = rig


@pytest.mark.parametrize(
    ("feature", "stream", "pieces"),
    [(dynamic_prompt, True, 2), (approvals, True, 2), (pii_in_a_prompt, True, 1), (pii_in_a_prompt, "always", 2)],
)
async def test_text_is_held_back_only_where_middleware_may_change_it(feature, stream, pieces):
    with serving_chat(world := World()) as world.url:
        case = Case(feature(world).agent, options={"stream": stream})
        async with hosting(rig, case) as kernel, kernel.stream("shop", "hello") as updates:
            assert len([update async for update in updates if isinstance(update, Output)]) == pieces


def test_anthropic_s_cache_writes_are_counted_by_how_long_they_last():
    details = {"cache_read": 1, "cache_creation": 0, "ephemeral_5m_input_tokens": 20, "ephemeral_1h_input_tokens": 300}
    usage = {"input_tokens": 4321, "output_tokens": 0, "total_tokens": 4321, "input_token_details": details}
    amounts = _amounts(AIMessage("", usage_metadata=usage))
    assert [amounts[f"{name}_tokens"] for name in ("input", "cache_write", "cache_write_1h")] == [4000, 320, 300]
