"""Agents of the OpenAI Agents SDK whose model is a script."""

import json
from types import SimpleNamespace

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunContextWrapper,
    Runner,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from quiesce_openai_agents import durable as durable
from quiesce_openai_agents._items import ITEMS

from tests.plugins.adapters.recorded import MODEL, openai_client
from tests.plugins.adapters.script import blocks_of, in_our_words, words

DIALECT = ITEMS
NO_LIMIT = {"run_options": {"max_turns": 100}}

set_tracing_disabled(True)


class Scripted(Model):
    def __init__(self, reply):
        self._reply = reply

    async def get_response(self, system_instructions, input, model_settings, tools, *_, **__):
        text, calls = blocks_of(self._reply(in_our_words(ITEMS, input), [t.name for t in tools], system_instructions))
        content = [ResponseOutputText(type="output_text", annotations=[], text=text)]
        said = ResponseOutputMessage(
            type="message", role="assistant", status="completed", id=f"m{len(input)}", content=content
        )
        made = [
            ResponseFunctionToolCall(type="function_call", name=c.name, call_id=c.id, arguments=json.dumps(c.arguments))
            for c in calls
        ]
        return ModelResponse([said, *made] if text else made, Usage(1, input_tokens=10, output_tokens=2), None)

    async def stream_response(self, *args, **kwargs):
        response = await self.get_response(*args, **kwargs)
        for item in response.output:
            for word in words(item.content[0].text) if item.type == "message" else ():
                yield SimpleNamespace(type="response.output_text.delta", delta=word)
        done = SimpleNamespace(output=response.output, usage=response.usage, id=None)
        yield SimpleNamespace(type="response.completed", response=done)


def agent(
    reply, tools, *, instructions="Be brief.", approval=None, output=None, dependencies=None, name="shop", **options
):
    tools = [
        t if isinstance(t, FunctionTool) else function_tool(t, needs_approval=t.__name__ == approval) for t in tools
    ]
    return Agent(name, instructions=instructions, model=Scripted(reply), tools=tools, output_type=output, **options)


def on_loopback(url):
    return Agent("shop", model=responses_model(url))


def responses_model(url, name=MODEL):
    return OpenAIResponsesModel(name, openai_client(url))


def chat_model(url, name="gpt-4o"):
    return OpenAIChatCompletionsModel(name, openai_client(url))


def on_chat(url, name="gpt-4o", tools=()):
    return Agent("shop", model=chat_model(url, name), tools=[*map(function_tool, tools)])


async def run_alone(case, run):
    given = [*run.history, {"role": "user", "content": case.prompt}]
    while (result := await Runner.run(case.agent, given, **case.options.get("run_options", {}))).interruptions:
        given = result.to_state()
        for asked in result.interruptions:
            run.approvals.append(asked.name)
            given.approve(asked)
    run.history = result.to_input_list()
    return result.final_output if isinstance(result.final_output, str) else result.final_output.model_dump()


def any_arguments(name, run):
    schema = {"type": "object"}
    return FunctionTool(name, "", schema, lambda context, text: run(json.loads(text)), strict_json_schema=False)


def with_dependencies(run, kind):
    async def add(ctx: RunContextWrapper[kind], item: str) -> str:
        return await run(ctx.context, item)

    return add


def dependencies_option(kind):
    return {"context": kind}


def typed_reply(value):
    return json.dumps(value, separators=(",", ":"))


async def run_plainly(agent, prompt):
    return (await Runner.run(agent, prompt)).final_output
