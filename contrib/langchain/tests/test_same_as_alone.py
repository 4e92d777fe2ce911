"""LangChain's features, alone and under `durable()`."""

from contextlib import aclosing

import httpx2
import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as theirs
from langchain.agents.middleware import AgentState
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.mcp import MCPAdapter
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from quiesce_langchain import Durability
from quiesce_langchain._models import _amounts

from quiesce import Output, PluginError
from tests.kernel.rig import new_store
from tests.plugins.adapters import on_langchain as rig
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

feature = Features()


def agent(world, *middleware, model="gpt-4o", more=(), **options):
    options |= {"middleware": [*middleware, Durability()], "checkpointer": InMemorySaver()}
    return create_agent(rig.chat_model(world.url, model), [*world.tools(), *more], **options)


@feature
def parallel_tools(world):
    return Case(agent(world, system_prompt="Be brief."))


@feature
def typed_by_a_tool(world):
    return Case(agent(world, response_format=ToolStrategy(Receipt)))


@feature
def typed_by_the_provider(world):
    return Case(agent(world, response_format=ProviderStrategy(Receipt)), "hi")


@feature
def approvals(world):
    return Case(agent(world, theirs.HumanInTheLoopMiddleware({"refund": True})))


@feature
def dynamic_prompt(world):
    return Case(agent(world, theirs.dynamic_prompt(lambda request: f"{len(request.messages)} messages.")))


@feature
def return_direct(world):
    return Case(agent(world, more=[tool("direct", return_direct=True)(world.tools()[0])]), "direct {}")


@feature
def model_fallback(world):
    return Case(agent(world, theirs.ModelFallbackMiddleware(rig.chat_model(world.url, "gpt-4o")), model="down"))


@feature
def call_limits(world):
    return Case(agent(world, theirs.ToolCallLimitMiddleware(run_limit=2), theirs.ModelCallLimitMiddleware(run_limit=2)))


@feature
def pii_in_a_prompt(world):
    return Case(agent(world, theirs.PIIMiddleware("credit_card")), f"Mine is {CARD}", CARD)


@feature
def pii_in_a_result(world):
    pii = theirs.PIIMiddleware("credit_card", apply_to_tool_results=True)
    return Case(agent(world, pii), 'card {} ; refund {"euros": 5}', CARD)


@feature
def pii_in_a_reply(world):
    pii = theirs.PIIMiddleware("word", detector="Done", apply_to_input=False, apply_to_output=True)
    return Case(agent(world, pii), secret="Done")


@feature
def pii_blocked(world):
    pii = theirs.PIIMiddleware("credit_card", strategy="block", apply_to_tool_results=True)
    return Case(agent(world, pii), "card {}", CARD, fails_with="PIIDetectionError")


@feature
def a_wrapper_redacts(world):
    @theirs.wrap_model_call
    async def censor(request, handler):
        [reply] = (await handler(request)).result
        return reply if reply.tool_calls else AIMessage("Censored.")

    return Case(agent(world, censor), secret="Done")


@feature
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


def helper(world, name="helper"):
    return rig.chat_model(world.url, name)


@feature
def summaries(world):
    summarising = theirs.SummarizationMiddleware(helper(world), trigger=("messages", 3), keep=("messages", 2))
    return Case(agent(world, summarising))


@feature
def tool_selection(world):
    return Case(agent(world, theirs.LLMToolSelectorMiddleware(model=helper(world, "selector"))), secret='"tools"')


@feature
def tool_emulation(world):
    return Case(agent(world, theirs.LLMToolEmulator(tools=["find"], model=helper(world))))


@feature
def a_model_in_sync_middleware(world):
    @theirs.before_agent
    def judge(state, runtime):
        helper(world).invoke("Is it safe?")

    return Case(agent(world, judge), secret="Helped")


@feature
def an_agent_in_middleware(world):
    inner = create_agent(helper(world), middleware=[Durability()])

    @theirs.before_agent
    async def judge(state, runtime):
        await inner.ainvoke({"messages": ["Is it safe?"]})

    return Case(agent(world, judge), secret="Helped", options={"stream": "always"})


@feature
def a_subagent(world):
    inner = create_agent(helper(world))

    async def ask() -> str:
        """Ask."""
        return (await inner.ainvoke({"messages": ["why"]})).get("messages")[-1].text

    return Case(agent(world, more=[ask]), "ask {} ; find {}")


@feature
def a_sync_subagent(world):
    inner = create_agent(helper(world))

    def ask() -> str:
        """Ask."""
        return inner.invoke({"messages": ["why"]})["messages"][-1].text

    return Case(agent(world, more=[ask]), "ask {} ; find {}")


def flaky_tool(world):
    async def flaky() -> str:
        """Fail."""
        world.effects.append("flaky")
        raise KeyError("x")

    return flaky


@feature
def tool_retries(world):
    retrying = theirs.ToolRetryMiddleware(
        max_retries=1, retry_on=(KeyError,), initial_delay=0.01, on_failure=lambda error: "it failed"
    )
    return Case(agent(world, retrying, more=[flaky_tool(world)]), "flaky {} ; find {}")


@feature
def tool_errors(world):
    handling = theirs.ToolErrorMiddleware(lambda error, request: type(error).__name__)
    return Case(agent(world, handling, more=[flaky_tool(world)]), "flaky {} ; find {}")


@feature
def model_retries(world):
    retrying = theirs.ModelRetryMiddleware(max_retries=1, initial_delay=0.01, on_failure=lambda error: "It is down.")
    return Case(agent(world, retrying, model="down"))


@feature
def a_to_do_list(world):
    prompt = 'write_todos {"todos": [{"content": "a", "status": "pending"}]} ; find {}'
    return Case(agent(world, theirs.TodoListMiddleware()), prompt)


@feature
def context_editing(world):
    return Case(agent(world, theirs.ContextEditingMiddleware(edits=[theirs.ClearToolUsesEdit(trigger=1, keep=1)])))


@feature
def tool_search(world):
    searching = theirs.ToolSearchMiddleware(searchable_tools=["refund"])
    return Case(agent(world, searching), 'tool_search {"query": "pay a customer back"} ; refund {"euros": 5}')


@feature
def a_jump(world):
    @theirs.before_model(can_jump_to=["end"])
    def stop(state, runtime):
        if len(state["messages"]) > 2:
            return {"messages": [AIMessage("Stopped.")], "jump_to": "end"}

    return Case(agent(world, stop))


@feature
def state_and_commands(world):
    class State(AgentState):
        user: str

    async def log_in(runtime: ToolRuntime) -> Command:
        """Log in."""
        return Command(update={"user": "ann", "messages": [ToolMessage("in", tool_call_id=runtime.tool_call_id)]})

    async def who(runtime: ToolRuntime) -> str:
        """Who."""
        return runtime.state["user"]

    return Case(agent(world, more=[log_in, who], state_schema=State), "log_in {} ; who {}")


@feature
def a_store(world):
    async def note(runtime: ToolRuntime) -> str:
        """Note."""
        await runtime.store.aput(("users",), "ann", {"likes": "tea"})
        return str((await runtime.store.aget(("users",), "ann")).value)

    return Case(agent(world, more=[note], store=InMemoryStore()), "note {} ; find {}")


@feature
def bad_calls(world):
    return Case(agent(world), 'refund {"euros": "many"} & nothing {} ; find {}')


@feature
def models_that_stream_or_block(world):
    async def stream() -> str:
        """Ask."""
        return "".join([chunk.text async for chunk in helper(world).astream("why")])

    def stream_in_a_thread() -> str:
        """Ask."""
        return "".join(chunk.text for chunk in helper(world).bind(seed=1).stream("why"))

    async def block() -> str:
        """Ask."""
        return helper(world).invoke("why").text

    return Case(agent(world, more=[stream, stream_in_a_thread, block]), "stream {} ; stream_in_a_thread {} ; block {}")


@feature
def middleware_after_ours(world):
    @theirs.wrap_model_call
    async def think_twice(request, handler):
        await helper(world).ainvoke("why")
        async for _ in helper(world).astream("how"):
            pass
        return await handler(request)

    late = create_agent(rig.chat_model(world.url), world.tools(), middleware=[Durability(), think_twice])
    return Case(late, "find {}", "Helped", options={"stream": "always"})


@feature
async def mcp_tools(world):
    adapter = await world.stack.enter_async_context(MCPAdapter(f"{world.url}/mcp"))
    return Case(agent(world, more=await adapter.list_tools()), SHIPPING)


def on_responses(world, *more, **options):
    model = rig.chat_model(world.url, "gpt-5", use_responses_api=True, **options)
    return create_agent(model, [*world.tools(), *more], middleware=[Durability()], checkpointer=InMemorySaver())


@feature
def the_provider_s_own_tool(world):
    return Case(on_responses(world, {"type": "web_search"}))


@feature
def compaction_within_a_reply(world):
    return Case(on_responses(world, context_management=[{"type": "compaction", "compact_threshold": 1000}]))


class TestSameAsAlone(SameAsAloneSuite):
    rig = rig
    features = feature
    lasting = (the_provider_s_own_tool, compaction_within_a_reply, summaries)


@pytest.mark.parametrize(
    ("feature", "stream", "pieces"),
    [(dynamic_prompt, True, 2), (approvals, True, 2), (pii_in_a_prompt, True, 1), (pii_in_a_prompt, "always", 2)],
)
async def test_text_is_held_back_only_where_middleware_may_change_it(world, feature, stream, pieces):
    case = Case(feature(world).agent, options={"stream": stream})
    async with hosting(rig, case) as kernel, kernel.stream("shop", "hello") as updates:
        assert len([update async for update in updates if isinstance(update, Output)]) == pieces


def test_anthropic_s_cache_writes_are_counted_by_how_long_they_last():
    details = {"cache_read": 1, "cache_creation": 0, "ephemeral_5m_input_tokens": 20, "ephemeral_1h_input_tokens": 300}
    usage = {"input_tokens": 4321, "output_tokens": 0, "total_tokens": 4321, "input_token_details": details}
    amounts = _amounts(AIMessage("", usage_metadata=usage))
    assert [amounts[f"{name}_tokens"] for name in ("input", "cache_write", "cache_write_1h")] == [4000, 320, 300]


async def test_a_decision_model_is_refused_at_loading(world):
    judged = agent(world, theirs.AutoModeMiddleware(tools=["refund"], classifier=None))
    with pytest.raises(PluginError, match="AutoModeMiddleware asks a decision model"):
        async with hosting(rig, Case(judged)):
            pass


async def test_a_secret_in_an_exception_s_attributes_is_not_journalled(world, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-very-secret-1234")
    store = new_store()
    stored = []
    commit = store.ledger.commit

    async def noting(batch):
        stored.append(repr(batch))
        return await commit(batch)

    async def fetch() -> str:
        """Fetch."""
        error = KeyError("x")
        error.sent = {"headers": ["Bearer sk-very-secret-1234"]}
        raise error

    monkeypatch.setattr(store.ledger, "commit", noting)
    case = Case(agent(world, more=[fetch]))
    async with hosting(rig, case, config={"secrets": {"shop": {"env": "SHOP_KEY"}}}, driver=store) as kernel:
        await kernel.run("shop", "fetch {}")
    assert "Bearer" in str(stored) and "very-secret" not in str(stored)


@pytest.mark.parametrize("way", ["in a tool", "in a sync tool", "in a prompt"])
async def test_embeddings_are_estimated_and_priced(world, way):
    model = OpenAIEmbeddings(
        model="text-embedding-3-small", check_embedding_ctx_length=False, **rig.connection(world.url)
    )
    store = InMemoryVectorStore(model)
    query = "word " * 400

    async def search() -> str:
        """Search."""
        return str(await store.asimilarity_search(query))

    def search_in_a_thread() -> str:
        """Search."""
        return str(store.similarity_search(query))

    retrieving = theirs.dynamic_prompt(lambda request: str(store.similarity_search(query)))
    searching = agent(world, *[retrieving] * (way == "in a prompt"), more=[search, search_in_a_thread])
    prompt = {"in a tool": "search {}", "in a sync tool": "search_in_a_thread {}", "in a prompt": "hi"}[way]
    async with hosting(rig, Case(searching)) as kernel:
        ending = await kernel.run("shop", prompt)
    [used] = [each.amounts for each in ending.usage if not each.amounts["output_tokens"]]
    assert 500 <= used["input_tokens"] < 550 and used["cost"] == pytest.approx(used["input_tokens"] * 0.02 / 1e6)


async def test_a_stream_that_its_reader_leaves_is_estimated(world):
    async def peek() -> str:
        """Ask."""
        async with aclosing(helper(world).astream("word " * 400)) as chunks:
            return (await anext(chunks)).text

    async with hosting(rig, Case(agent(world, more=[peek]))) as kernel:
        assert 530 <= tokens_in(await kernel.run("shop", "peek {}")) < 580


@pytest.mark.parametrize(("name", "said"), [("complete", "OpenAI completes text"), ("follow", 'events(version="v3")')])
async def test_a_request_that_cannot_be_counted_is_refused_by_name(world, name, said):
    async def complete() -> str:
        """Ask."""
        return await OpenAI(**rig.connection(world.url)).ainvoke("why")

    async def follow() -> str:
        """Ask."""
        return str(await helper(world).astream_events("why", version="v3"))

    async with hosting(rig, Case(agent(world, more=[complete, follow]))) as kernel:
        assert said in (await kernel.run("shop", f"{name} {{}}")).error
    assert len(world.requests) == 1
