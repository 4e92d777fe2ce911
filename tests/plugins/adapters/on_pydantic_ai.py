"""Pydantic AI agents whose model is a script."""

import json
from contextlib import asynccontextmanager

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext, Tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits
from quiesce_pydantic_ai import durable as durable
from quiesce_pydantic_ai._messages import MESSAGES

from quiesce.contracts.messages import ToolCall
from tests.plugins.adapters.recorded import MODEL, openai_client
from tests.plugins.adapters.script import blocks_of, in_our_words, words

DIALECT = MESSAGES
NO_LIMIT = {"run_options": {"usage_limits": UsageLimits(request_limit=None)}}


class Counted(FunctionModel):
    """A streamed reply says that it used the same as a whole one."""

    @asynccontextmanager
    async def request_stream(self, *args, **kwargs):
        async with super().request_stream(*args, **kwargs) as stream:
            yield stream
        stream._usage = RequestUsage(input_tokens=10, output_tokens=2)


def model(reply):
    def ask(messages, info):
        tools = [tool.name for tool in info.function_tools]
        return blocks_of(reply(in_our_words(MESSAGES, messages), tools, info.instructions))

    async def whole(messages, info):
        text, calls = ask(messages, info)
        parts = [*([TextPart(text)] if text else []), *(ToolCallPart(c.name, c.arguments, c.id) for c in calls)]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, output_tokens=2))

    async def streamed(messages, info):
        text, calls = ask(messages, info)
        for word in words(text):
            yield word
        for at, call in enumerate(calls):
            yield {at: DeltaToolCall(call.name, json.dumps(call.arguments), tool_call_id=call.id)}

    return Counted(whole, stream_function=streamed, model_name="scripted")


def agent(reply, tools, *, instructions="Be brief.", approval=None, output=str, dependencies=object, **options):
    tools = [
        each if isinstance(each, Tool) else Tool(each, requires_approval=each.__name__ == approval) for each in tools
    ]
    options |= {"instructions": instructions, "output_type": output, "deps_type": dependencies}
    return Agent(model(reply), tools=tools, **options)


def on_loopback(url):
    return Agent(responses_model(url))


def _provider(url):
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIProvider(openai_client=openai_client(url))


def responses_model(url, name=MODEL):
    from pydantic_ai.models.openai import OpenAIResponsesModel

    return OpenAIResponsesModel(name, provider=_provider(url))


def chat_model(url, name="gpt-4o"):
    from pydantic_ai.models.openai import OpenAIChatModel

    return OpenAIChatModel(name, provider=_provider(url))


def embedding_model(url):
    from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel

    return OpenAIEmbeddingModel("text-embedding-3-small", provider=_provider(url))


def on_chat(url, name="gpt-4o", tools=()):
    return Agent(chat_model(url, name), tools=tools)


async def run_alone(case, run):
    result = await case.agent.run(case.prompt, message_history=run.history, **case.options.get("run_options", {}))
    while isinstance(asked := result.output, DeferredToolRequests):
        run.approvals += [call.tool_name for call in asked.approvals]
        approved = DeferredToolResults(approvals={call.tool_call_id: True for call in asked.approvals})
        result = await case.agent.run(message_history=result.all_messages(), deferred_tool_results=approved)
    run.history = result.all_messages()
    return result.output if isinstance(result.output, str) else result.output.model_dump()


def any_arguments(name, run):
    async def call(**args):
        return await run(args)

    return Tool.from_schema(call, name, "", {"type": "object"})


def with_dependencies(run, kind):
    async def add(ctx: RunContext[kind], item: str) -> str:
        return await run(ctx.deps, item)

    return add


def dependencies_option(kind):
    return {}


def typed_reply(value):
    return [ToolCall("answer", "final_result", value)]


async def run_plainly(agent, prompt):
    return (await agent.run(prompt)).output
