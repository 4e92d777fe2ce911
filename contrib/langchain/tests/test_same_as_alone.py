"""LangChain's features, alone and under `durable()`."""

import httpx2
import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as theirs
from langchain.agents.middleware import AgentState
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from quiesce_langchain import Durability
from quiesce_langchain._models import _amounts

from quiesce import Output, PluginError
from tests.kernel.rig import new_store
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


def helper(world, name="helper"):
    return rig.chat_model(world.url, name)


def summaries(world):
    summarising = theirs.SummarizationMiddleware(helper(world), trigger=("messages", 3), keep=("messages", 2))
    return Case(agent(world, summarising))


def tool_selection(world):
    return Case(agent(world, theirs.LLMToolSelectorMiddleware(model=helper(world, "selector"))), secret='"tools"')


def tool_emulation(world):
    return Case(agent(world, theirs.LLMToolEmulator(tools=["find"], model=helper(world))))


def a_model_in_sync_middleware(world):
    @theirs.before_agent
    def judge(state, runtime):
        helper(world).invoke("Is it safe?")

    return Case(agent(world, judge), secret="Helped")


def an_agent_in_middleware(world):
    inner = create_agent(helper(world), middleware=[Durability()])

    @theirs.before_agent
    async def judge(state, runtime):
        await inner.ainvoke({"messages": ["Is it safe?"]})

    return Case(agent(world, judge), secret="Helped", options={"stream": "always"})


def a_subagent(world):
    inner = create_agent(helper(world))

    async def ask() -> str:
        """Ask."""
        return (await inner.ainvoke({"messages": ["why"]})).get("messages")[-1].text

    return Case(agent(world, more=[ask]), "ask {} ; find {}")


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


def tool_retries(world):
    retrying = theirs.ToolRetryMiddleware(
        max_retries=1, retry_on=(KeyError,), initial_delay=0.01, on_failure=lambda error: "it failed"
    )
    return Case(agent(world, retrying, more=[flaky_tool(world)]), "flaky {} ; find {}")


def tool_errors(world):
    handling = theirs.ToolErrorMiddleware(lambda error, request: type(error).__name__)
    return Case(agent(world, handling, more=[flaky_tool(world)]), "flaky {} ; find {}")


def model_retries(world):
    retrying = theirs.ModelRetryMiddleware(max_retries=1, initial_delay=0.01, on_failure=lambda error: "It is down.")
    return Case(agent(world, retrying, model="down"))


def a_to_do_list(world):
    prompt = 'write_todos {"todos": [{"content": "a", "status": "pending"}]} ; find {}'
    return Case(agent(world, theirs.TodoListMiddleware()), prompt)


def context_editing(world):
    return Case(agent(world, theirs.ContextEditingMiddleware(edits=[theirs.ClearToolUsesEdit(trigger=1, keep=1)])))


def tool_search(world):
    searching = theirs.ToolSearchMiddleware(searchable_tools=["refund"])
    return Case(agent(world, searching), 'tool_search {"query": "pay a customer back"} ; refund {"euros": 5}')


def a_jump(world):
    @theirs.before_model(can_jump_to=["end"])
    def stop(state, runtime):
        if len(state["messages"]) > 2:
            return {"messages": [AIMessage("Stopped.")], "jump_to": "end"}

    return Case(agent(world, stop))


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


def a_store(world):
    async def note(runtime: ToolRuntime) -> str:
        """Note."""
        await runtime.store.aput(("users",), "ann", {"likes": "tea"})
        return str((await runtime.store.aget(("users",), "ann")).value)

    return Case(agent(world, more=[note], store=InMemoryStore()), "note {} ; find {}")


def bad_calls(world):
    return Case(agent(world), 'refund {"euros": "many"} & nothing {} ; find {}')


FEATURES = [
    parallel_tools,
    typed_by_a_tool,
    typed_by_the_provider,
    approvals,
    dynamic_prompt,
    return_direct,
    model_fallback,
    call_limits,
    pii_in_a_prompt,
    pii_in_a_result,
    pii_in_a_reply,
    pii_blocked,
    a_wrapper_redacts,
    a_tool_s_http_error,
    summaries,
    tool_selection,
    tool_emulation,
    a_model_in_sync_middleware,
    an_agent_in_middleware,
    a_subagent,
    a_sync_subagent,
    tool_retries,
    tool_errors,
    model_retries,
    a_to_do_list,
    context_editing,
    tool_search,
    a_jump,
    state_and_commands,
    a_store,
    bad_calls,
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


async def test_a_decision_model_is_refused_at_loading():
    with serving_chat(world := World()) as world.url:
        judged = agent(world, theirs.AutoModeMiddleware(tools=["refund"], classifier=None))
        with pytest.raises(PluginError, match="AutoModeMiddleware asks a decision model"):
            async with hosting(rig, Case(judged)):
                pass


async def test_a_secret_in_an_exception_s_attributes_is_not_journalled(monkeypatch):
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
    with serving_chat(world := World()) as world.url:
        case = Case(agent(world, more=[fetch]))
        async with hosting(rig, case, config={"secrets": {"shop": {"env": "SHOP_KEY"}}}, driver=store) as kernel:
            await kernel.run("shop", "fetch {}")
    assert "Bearer" in str(stored) and "very-secret" not in str(stored)
