"""Pydantic AI's features, alone and under `durable()`."""

import asyncio
from dataclasses import replace

import anyio
import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    Embedder,
    FunctionToolset,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    TextOutput,
    Tool,
    ToolReturn,
    WebSearchTool,
    direct,
)
from pydantic_ai.capabilities import (
    CompactionThreshold,
    Hooks,
    ModelFallback,
    NativeCompaction,
    NativeTool,
    PrepareTools,
    ProcessHistory,
    RetryOnModelErrors,
)
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelRequest, ModelResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAICompaction
from pydantic_ai.usage import UsageLimits
from quiesce_pydantic_ai import Durability

from quiesce import Failed
from quiesce.adapters import current_turn
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Request
from tests.kernel.rig import new_store
from tests.plugins.adapters import on_pydantic_ai as rig
from tests.plugins.adapters.differential import (
    CARD,
    SHIPPING,
    Case,
    Features,
    Receipt,
    SameAsAloneSuite,
    hosting,
    tokens_in,
)
from tests.plugins.adapters.differential import world as world
from tests.plugins.adapters.recorded import DUMMY_KEY, http_client

feature = Features()
WHY = [ModelRequest.user_text_prompt("why")]


def agent(world, *more, model=None, **options):
    return Agent(model or rig.chat_model(world.url), tools=[*world.tools(), *more], **options)


@feature
def parallel_tools(world):
    return Case(agent(world, instructions=lambda: "Be brief.", system_prompt="You serve a shop."))


@feature
def typed_by_a_tool(world):
    return Case(agent(world, output_type=Receipt))


@feature
def typed_by_the_provider(world):
    return Case(agent(world, output_type=NativeOutput(Receipt)))


@feature
def approvals(world):
    pay = Tool(world.tools()[1], name="pay", requires_approval=True)
    return Case(agent(world, pay, output_type=[str, DeferredToolRequests]), 'find {} ; pay {"euros": 5}')


@feature
def a_tool_asks_for_a_retry(world):
    async def picky(euros: int) -> str:
        world.effects.append("picky")
        raise ModelRetry("too much")

    return Case(agent(world, picky), 'picky {"euros": 5} ; refund {"euros": "many"} ; find {}')


@feature
def a_timeout(world):
    async def hang() -> str:
        world.effects.append("hang")
        await anyio.sleep_forever()

    return Case(agent(world, Tool(hang, timeout=0.02)), "hang {} ; find {}", options={"effects": {"hang": "none"}})


@feature
def a_tool_s_error(world):
    async def broken() -> str:
        world.effects.append("broken")
        raise KeyError("x")

    return Case(agent(world, broken), "broken {}", fails_with="KeyError")


@feature
def a_validator_redacts(world):
    redacting = agent(world)
    redacting.output_validator(lambda text: text.replace("Done", "Over"))
    return Case(redacting, secret="Done")


@feature
def an_output_function(world):
    def censor(text: str) -> str:
        return "Censored."

    return Case(agent(world, output_type=TextOutput(censor)), secret="Done")


@feature
def a_hook_redacts_a_result(world):
    async def redact(ctx, *, call, tool_def, args, result):
        return result.replace(CARD, "a secret")

    return Case(agent(world, capabilities=[Hooks(after_tool_execute=redact)]), "card {} ; find {}", CARD)


@feature
def a_history_processor(world):
    return Case(agent(world, capabilities=[ProcessHistory(lambda messages: messages[-9:])]))


@feature
def fallback_on_an_outage(world):
    return Case(agent(world, model=FallbackModel(rig.chat_model(world.url, "down"), rig.chat_model(world.url))))


@feature
def fallback_on_a_refusal(world):
    def is_refused(response: ModelResponse) -> bool:
        return response.finish_reason == "content_filter"

    models = rig.chat_model(world.url, "gpt-4o-mini"), rig.chat_model(world.url)
    return Case(agent(world, model=FallbackModel(*models, fallback_on=is_refused)))


@feature
def usage_limits(world):
    options = {"run_options": {"usage_limits": UsageLimits(request_limit=2)}}
    return Case(agent(world), options=options, fails_with="UsageLimitExceeded")


def helper(world, **options):
    return Agent(rig.chat_model(world.url, "helper"), **options)


@feature
def delegation(world):
    async def ask(ctx: RunContext) -> str:
        return (await helper(world).run("why", usage=ctx.usage)).output

    return Case(agent(world, ask), "ask {} ; find {}")


@feature
def delegation_in_a_sync_tool(world):
    def ask() -> str:
        return asyncio.run(helper(world).run("why")).output

    return Case(agent(world, ask), "ask {} ; find {}")


@feature
def delegation_in_a_stream(world):
    async def ask() -> str:
        async with helper(world).run_stream("why") as result:
            return await result.get_output()

    return Case(agent(world, ask), "ask {} ; find {}")


@feature
def a_history_processor_s_agent(world):
    async def summarise(messages):
        await helper(world).run(f"Sum up {len(messages)}")
        await helper(world, capabilities=[Durability()]).run(f"Check {len(messages)}")
        return messages

    return Case(agent(world, capabilities=[ProcessHistory(summarise)]), secret="Helped")


@feature
def a_validator_s_agent(world):
    judged = agent(world)

    @judged.output_validator
    async def judge(text: str) -> str:
        await helper(world).run("Is it safe?")
        return text

    return Case(judged, secret="Helped")


@feature
def typed_by_the_prompt(world):
    return Case(agent(world, output_type=PromptedOutput(Receipt)))


@feature
def an_approval_that_a_tool_asks_for(world):
    async def pay(ctx: RunContext, euros: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        world.effects.append("pay")
        return "paid"

    return Case(agent(world, pay, output_type=[str, DeferredToolRequests]), 'pay {"euros": 5} ; find {}')


@feature
def toolsets(world):
    tools = FunctionToolset(world.tools()).prefixed("eu").filtered(lambda ctx, tool: tool.name != "eu_card")
    asking = tools.approval_required(lambda ctx, tool, args: "euros" in args)
    options = {"toolsets": [asking], "output_type": [str, DeferredToolRequests]}
    return Case(agent(world, **options), 'eu_find {} ; eu_refund {"euros": 5}')


@feature
def prepared_tools(world):
    return Case(agent(world, capabilities=[PrepareTools(lambda ctx, tools: tools[: ctx.run_step])]))


@feature
def a_rich_result(world):
    async def look() -> ToolReturn:
        return ToolReturn("seen", content="It is red.", metadata={"card": CARD})

    return Case(agent(world, look), "look {} ; find {}")


@feature
def an_error_hook(world):
    async def broken() -> str:
        world.effects.append("broken")
        raise KeyError("x")

    async def explain(ctx, *, call, tool_def, args, error):
        return f"a key is missing: {isinstance(error, KeyError)}"

    return Case(agent(world, broken, capabilities=[Hooks(tool_execute_error=explain)]), "broken {} ; find {}")


@feature
def fallback_by_a_capability(world):
    spare = rig.chat_model(world.url)
    falling = agent(world, model=rig.chat_model(world.url, "down"), capabilities=[ModelFallback(spare)])
    return Case(falling, options={"models": {"spare": spare}})


@feature
def model_retries(world):
    retrying = RetryOnModelErrors(max_attempts=2, initial_delay=0.01)
    failing = agent(world, model=rig.chat_model(world.url, "down"), capabilities=[retrying])
    return Case(failing, options={"retries": 0}, fails_with="503")


@feature
def a_limit_on_tool_calls(world):
    options = {"run_options": {"usage_limits": UsageLimits(tool_calls_limit=2)}}
    return Case(agent(world), options=options, fails_with="UsageLimitExceeded")


@feature
def a_direct_request(world):
    async def ask() -> str:
        return (await direct.model_request(rig.chat_model(world.url, "helper"), WHY)).text

    async def ask_in_a_stream() -> str:
        async with direct.model_request_stream(rig.chat_model(world.url, "helper"), WHY) as stream:
            async for _ in stream:
                pass
        return stream.get().text

    def ask_in_a_thread() -> str:
        return direct.model_request_sync(rig.chat_model(world.url, "helper"), WHY).text

    return Case(agent(world, ask, ask_in_a_stream, ask_in_a_thread), "ask {} ; ask_in_a_stream {} ; ask_in_a_thread {}")


@feature
def a_direct_request_in_a_processor(world):
    async def summarise(messages):
        await direct.model_request(FallbackModel(rig.chat_model(world.url, "helper")), WHY)
        return messages

    return Case(agent(world, capabilities=[ProcessHistory(summarise)]), "find {}", "Helped")


@feature
def embeddings(world):
    async def embed() -> str:
        return str((await Embedder(rig.embedding_model(world.url)).embed_query("why")).embeddings)

    return Case(agent(world, embed), "embed {} ; find {}")


@feature
def mcp_tools(world):
    return Case(agent(world, toolsets=[MCPToolset(f"{world.url}/mcp", http_client=http_client())]), SHIPPING)


@feature
def the_provider_s_own_tool(world):
    return Case(agent(world, model=rig.responses_model(world.url, "gpt-5"), capabilities=[NativeTool(WebSearchTool())]))


@feature
def compaction_within_a_reply(world):
    compacting = OpenAICompaction(token_threshold=1000)
    return Case(agent(world, model=rig.responses_model(world.url, "gpt-5"), capabilities=[compacting]))


@feature
def compaction_on_demand(world):
    compacting = [NativeCompaction(), CompactionThreshold(tokens=12)]
    return Case(agent(world, model=rig.responses_model(world.url, "gpt-5"), capabilities=compacting))


class TestSameAsAlone(SameAsAloneSuite):
    rig = rig
    features = feature
    lasting = (the_provider_s_own_tool, compaction_within_a_reply, compaction_on_demand)


async def test_each_reply_of_a_fallback_is_priced_by_the_model_that_gave_it(world):
    async with hosting(rig, fallback_on_a_refusal(world)) as kernel:
        small, large = (each.amounts["cost"] for each in (await kernel.run("shop", "hi")).usage)
    assert 0 < 10 * small < large


async def test_a_model_of_ours_that_a_tool_asks_is_counted_once(world, monkeypatch):
    async def ask() -> str:
        return str(await current_turn().call("model:own", {"request": Request([Message("user", [Text("why")])])}))

    monkeypatch.setenv("OWN_KEY", DUMMY_KEY)
    own = {"backend": "pydantic-ai", "model": "openai-chat:helper", "base_url": world.url, "api_key_env": "OWN_KEY"}
    async with hosting(rig, Case(agent(world, ask)), config={"models": {"own": own}}) as kernel:
        ending = await kernel.run("shop", "ask {}")
    assert "Helped." in ending.result["text"] and tokens_in(ending) == 45


async def test_embeddings_have_their_own_price_and_spend_the_budget(world):
    case = replace(embeddings(world), options={"price": {"input": 0, "output": 0}})
    async with hosting(rig, case, config={"budgets": {"agents": {"shop": {"money": 1e-9}}}}) as kernel:
        ending = await kernel.run("shop", case.prompt)
    costs = [each.amounts["cost"] for each in ending.usage if "cost" in each.amounts]
    assert isinstance(ending, Failed) and "is spent" in ending.error
    assert costs == [0, pytest.approx(15 * 0.02 / 1e6)]


async def test_a_batch_is_refused_by_name(world):
    async def ask() -> str:
        return str(await rig.responses_model(world.url).batch_create([]))

    async with hosting(rig, Case(agent(world, ask))) as kernel:
        assert "a batch of Pydantic AI cannot be counted" in (await kernel.run("shop", "ask {}")).error


async def test_a_call_that_a_crash_cut_short_counts_to_the_limit(world):
    began = anyio.Event()

    async def hang() -> str:
        began.set()
        await anyio.sleep_forever()

    case = Case(agent(world, hang), options={"run_options": {"usage_limits": UsageLimits(tool_calls_limit=1)}})
    store = new_store()
    async with hosting(rig, case, driver=store) as kernel:
        await kernel.send("shop", "hang {} ; find {}", session="s", id="m")
        await began.wait()
    async with hosting(rig, case, driver=store) as kernel:
        ending = await kernel.run("shop", "hang {} ; find {}", session="s", id="m")
    assert not world.effects and "tool_calls_limit" in ending.error
