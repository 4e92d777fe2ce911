"""The suite that all adapters share, and what only LangChain has. The models are scripted."""

import logging
import operator
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    SummarizationMiddleware,
)
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from quiesce_langchain import durable

from quiesce import InvalidInput, PluginError
from tests.plugins.adapters import on_langchain as rig
from tests.plugins.adapters.suite import ASK, AdapterSuite, Down, Receipt, Shop


class TestSuite(AdapterSuite):
    rig = rig


@pytest.fixture
def shop():
    return Shop(rig)


class Books(AgentState):
    receipts: Annotated[list[Receipt], operator.add]


async def test_a_command_s_update_outlasts_a_wait_and_the_turn(shop):
    async def book(euros: int, runtime: ToolRuntime) -> Command:
        shop.done.append("book")
        said = ToolMessage(
            f"after {[each.euros for each in runtime.state['receipts']]}", tool_call_id=runtime.tool_call_id
        )
        return Command(update={"receipts": [Receipt(euros=euros)], "messages": [said]})

    async with shop.running(shop.agent(book, state_schema=Books, checkpointer=InMemorySaver()), config=ASK):
        await shop.say('book {"euros": 1} ; refund {"euros": 5} ; book {"euros": 2}')
        assert (await shop.answer(True)).result["text"] == "Done: after [] | paid 5 | after [1]"
        assert await shop.text('book {"euros": 3}') == "Done: after [1, 2]"
    assert shop.done == ["book", 5, "book", "book"] and len(shop.heard()) == 11


async def test_a_middleware_s_private_count_is_kept_between_turns(shop):
    async with shop.running(shop.agent(middleware=[ModelCallLimitMiddleware(thread_limit=2)])):
        texts = [await shop.text(word) for word in "abc"]
    assert texts[:2] == ["You said a", "You said b"] and "limit" in texts[2] and len(shop.requests) == 2


async def test_approvals_that_are_asked_call_by_call(shop):
    asking = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode="per_call")
    async with shop.running(shop.agent(middleware=[asking])):
        await shop.say('find {} & refund {"euros": 5} & refund {"euros": 6}')
        text = (await shop.answer(True, False)).result["text"]
    assert text.startswith("Done: found | paid 5 | ") and "denied by ann" in text and shop.done == ["find", 5]


async def test_an_artifact_and_a_fallback_come_back_from_the_journal(shop):
    @tool(response_format="content_and_artifact")
    async def measure():
        """Measures."""
        shop.done.append("measure")
        return "long", {"metres": 3}

    async def recall(runtime: ToolRuntime) -> str:
        return str(next(each.artifact for each in runtime.state["messages"] if each.type == "tool"))

    def down(*_):
        shop.done.append("down")
        raise Down("try later")

    tools = [measure, recall, *shop.agent().nodes["tools"].bound.tools_by_name.values()]
    agent = rig.agent(down, tools, middleware=[ModelFallbackMiddleware(rig.Scripted(reply=shop.reply))])
    async with shop.running(agent, config=ASK):
        await shop.say('measure {} ; refund {"euros": 5} ; recall {}')
        assert (await shop.answer(True)).result["text"] == "Done: long | paid 5 | {'metres': 3}"
    assert shop.done == ["down", "measure", "down", 5, "down", "down"]


async def test_a_summary_replaces_the_history_and_needs_no_warning(shop, caplog):
    summaries = []
    model = rig.Scripted(reply=lambda *_: summaries.append(1) or "SUMMARY")
    summarising = SummarizationMiddleware(model, trigger=("messages", 7), keep=("messages", 1))
    with caplog.at_level(logging.WARNING):
        async with shop.running(shop.agent(middleware=[summarising])):
            texts = [await shop.text(word) for word in "abcde"]
    assert not caplog.messages
    assert "SUMMARY" in shop.heard()[0] and (len(shop.heard()), len(summaries), texts[-1]) == (3, 1, "You said e")


async def test_what_cannot_be_durable_is_refused(shop):
    async def confirm() -> str:
        return interrupt("Sure?")

    with pytest.raises(InvalidInput, match=r"middleware=\[Durability"):
        durable(create_agent(rig.Scripted(reply=shop.reply)), name="shop")
    with pytest.raises(PluginError, match="interrupt_before"):
        async with shop.running(shop.agent(interrupt_before=["tools"])):
            pass
    async with shop.running(shop.agent(confirm)):
        assert '"confirm" calls interrupt()' in (await shop.say("confirm {}")).error


async def test_an_agent_inside_a_tool_is_journalled_and_not_shown(shop):
    inner = Shop(rig)
    expert = inner.agent()

    async def ask_expert() -> str:
        return await rig.run_plainly(expert, 'find {} ; refund {"euros": 9}')

    async with shop.running(shop.agent(ask_expert), config=ASK, effects={"ask_expert": "none"}) as kernel:
        await shop.say("ask_expert {}")
        assert (await shop.answer(True)).result["text"] == "Done: Done: found | paid 9"
        assert "refund" not in str((await kernel.history("s"))[0].log)
    assert (inner.done, len(inner.requests)) == (["find", 9], 3)
