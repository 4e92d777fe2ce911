"""LangChain agents whose model is a script."""

import json
from collections.abc import Callable

import httpx2
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.types import Command
from quiesce_langchain import Durability
from quiesce_langchain import durable as durable
from quiesce_langchain._messages import MESSAGES

from quiesce.contracts.messages import ToolCall
from tests.plugins.adapters.recorded import DUMMY_KEY, MODEL, http_client
from tests.plugins.adapters.script import blocks_of, in_our_words, words

DIALECT = MESSAGES
NO_LIMIT = {}

USED = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}


class Scripted(BaseChatModel):
    reply: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self.bind(names=[tool["function"]["name"] if isinstance(tool, dict) else tool.name for tool in tools])

    def _ask(self, messages, names):
        instructions = messages[0].text if messages[0].type == "system" else None
        return blocks_of(self.reply(in_our_words(MESSAGES, messages), names, instructions))

    def _generate(self, messages, names=(), **_):
        text, calls = self._ask(messages, names)
        calls = [{"id": call.id, "name": call.name, "args": call.arguments} for call in calls]
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text, tool_calls=calls, usage_metadata=USED))])

    async def _agenerate(self, messages, **options):
        return self._generate(messages, **options)

    async def _astream(self, messages, names=(), **_):
        text, calls = self._ask(messages, names)
        for word in words(text):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        made = [
            {"id": c.id, "name": c.name, "args": json.dumps(c.arguments), "index": at} for at, c in enumerate(calls)
        ]
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=made, usage_metadata=USED))


def agent(
    reply, tools, *, instructions="Be brief.", approval=None, output=None, dependencies=None, middleware=(), **options
):
    for tool in tools:
        tool.__doc__ = tool.__doc__ or "A tool."
    middleware = [*middleware, *([HumanInTheLoopMiddleware({approval: True})] if approval else []), Durability()]
    options |= {"system_prompt": instructions, "response_format": output, "context_schema": dependencies}
    return create_agent(Scripted(reply=reply), tools, middleware=middleware, **options)


def on_loopback(url):
    return create_agent(chat_model(url, MODEL, use_responses_api=True), middleware=[Durability()])


def connection(url):
    clients = {"http_client": httpx2.Client(verify=False, trust_env=False), "http_async_client": http_client()}
    return {"base_url": url, "api_key": DUMMY_KEY, "max_retries": 0, **clients}


def chat_model(url, name="gpt-4o", **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=name, **connection(url), **options)


def on_chat(url, name="gpt-4o", tools=()):
    return create_agent(chat_model(url, name), tools, middleware=[Durability()])


async def run_alone(case, run):
    given, config = {"messages": [case.prompt]}, {"configurable": {"thread_id": "s"}}
    while interrupts := (state := await case.agent.ainvoke(given, config)).get("__interrupt__"):
        asked = [action["name"] for action in interrupts[0].value["action_requests"]]
        run.approvals += asked
        given = Command(resume={"decisions": [{"type": "approve"}] * len(asked)})
    run.history = state["messages"]
    return state["structured_response"].model_dump() if state.get("structured_response") else state["messages"][-1].text


def any_arguments(name, run):
    async def call(**args):
        return await run(args)

    return StructuredTool(
        name=name, description="A tool.", args_schema={"type": "object", "properties": {}}, coroutine=call
    )


def with_dependencies(run, kind):
    async def add(runtime: ToolRuntime[kind], item: str) -> str:
        return await run(runtime.context, item)

    return add


def dependencies_option(kind):
    return {}


def typed_reply(value):
    return [ToolCall("answer", "Receipt", value)]


async def run_plainly(agent, prompt):
    return (await agent.ainvoke({"messages": [prompt]}))["messages"][-1].text
