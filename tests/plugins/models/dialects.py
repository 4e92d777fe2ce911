"""Each provider's protocol, from the server's side: our own reading of how it answers, and of what it was sent.

`answer` takes a list of `Text` and `ToolCall`. `heard` gives a request's conversation as a flat list of
("system" | "user" | "assistant" | "result", text) and ("call", name, arguments).
"""

import json
import struct
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from quiesce.contracts.messages import Text
from quiesce_plugins.models.anthropic import anthropic
from quiesce_plugins.models.openai import openai
from quiesce_plugins.models.providers import pydantic_ai
from tests.plugins.models import anthropic_server
from tests.plugins.tools.rig import web_server

KEY_VARIABLE = "LOOPBACK_KEY"
SSE = {"content-type": "text/event-stream"}


class Heard:
    """A listener."""

    def __init__(self):
        self.pieces, self.usage = {"text": "", "thinking": ""}, {}

    def output(self, kind, data):
        self.pieces[kind] += data

    def record_usage(self, **amounts):
        self.usage = {name: self.usage.get(name, 0) + amount for name, amount in amounts.items()}


def sse(events, named=False, tail=""):
    lines = ((f"event: {each['type']}\n" if named else "") + f"data: {json.dumps(each)}\n\n" for each in events)
    return 200, SSE, "".join(lines) + tail


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def words(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def anthropic_answer(blocks):
    said = [b.text if isinstance(b, Text) else anthropic_server.tool_use(b.name, b.arguments, b.id) for b in blocks]
    return sse(anthropic_server.reply(*said), named=True)


def anthropic_heard(body):
    assert not [*anthropic_server.problems(body)]
    yield from [("system", words(body["system"]))] if "system" in body else ()
    for message in body["messages"]:
        for block in message["content"]:
            if block["type"] == "text":
                yield message["role"], block["text"]
            elif block["type"] == "tool_use":
                yield "call", block["name"], block["input"]
            elif block["type"] == "tool_result":
                yield "result", words(block["content"])


def chat_answer(blocks):
    deltas = []
    for at, block in enumerate(blocks):
        if isinstance(block, Text):
            deltas += [{"content": half} for half in halves(block.text)]
        else:
            function = {"name": block.name, "arguments": json.dumps(block.arguments)}
            call = {"index": at, "id": block.id or f"call{at:05}", "type": "function", "function": function}
            deltas.append({"tool_calls": [call]})
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    chunks = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    last = chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}
    return sse([*chunks, last], tail="data: [DONE]\n\n")


def chat_heard(body):
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
            yield "result", words(message["content"])
            continue
        assert not waiting
        yield from [(message["role"], text)] if (text := words(message.get("content"))) else ()
        for call in message.get("tool_calls") or ():
            waiting.append(call["id"])
            arguments = call["function"]["arguments"]
            yield "call", call["function"]["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def responses_events(items, ending="completed", **response):
    events = []
    for item in items:
        for part in item.get("content", ()):
            if part["type"] == "output_text":
                events += [{"type": "response.output_text.delta", "delta": half} for half in halves(part["text"])]
        events.append({"type": "response.output_item.done", "item": item})
    response = {"output": items, "usage": {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}, **response}
    return [*events, {"type": f"response.{ending}", "response": response}]


def responses_item(block, at=0):
    if isinstance(block, Text):
        content = [{"type": "output_text", "text": block.text, "annotations": []}]
        return {"type": "message", "id": f"msg_{at}", "role": "assistant", "content": content}
    call = {"call_id": block.id or f"call_{at}", "name": block.name, "arguments": json.dumps(block.arguments)}
    return {"type": "function_call", "id": f"fc_{at}", **call}


def responses_answer(blocks):
    return sse(responses_events([responses_item(block, at) for at, block in enumerate(blocks)]), named=True)


def responses_heard(body):
    assert body["store"] is False and "previous_response_id" not in body
    yield from [("system", body["instructions"])] if "instructions" in body else ()
    waiting, seen = [], set()
    for item in body["input"]:
        if item["type"] == "message":
            yield item["role"], words(item["content"])
        elif item["type"] == "function_call":
            assert item["call_id"] not in seen
            seen.add(item["call_id"])
            waiting.append(item["call_id"])
            yield "call", item["name"], json.loads(item["arguments"])
        elif item["type"] == "function_call_output":
            assert item["call_id"] == waiting.pop(0)
            yield "result", words(item["output"])
    assert not waiting


def gemini_answer(blocks):
    parts = []
    for block in blocks:
        if isinstance(block, Text):
            parts += [{"text": half} for half in halves(block.text)]
        else:
            parts.append({"functionCall": {"name": block.name, "args": block.arguments}})
    chunks = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    chunks[-1]["candidates"][0]["finishReason"] = "STOP"
    chunks[-1]["usageMetadata"] = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    return sse([{"modelVersion": "gemini-3-flash-preview", **chunk} for chunk in chunks])


def gemini_heard(body):
    yield from [("system", words(body["systemInstruction"]["parts"]))] if "systemInstruction" in body else ()
    for content in body["contents"]:
        for part in content["parts"]:
            if "functionCall" in part:
                yield "call", part["functionCall"]["name"], part["functionCall"]["args"]
            elif "functionResponse" in part:
                yield "result", *part["functionResponse"]["response"].values()
            elif "text" in part:
                yield {"model": "assistant"}.get(content["role"], "user"), part["text"]


def _aws_event(kind, payload):
    fields = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(head) + len(body) + 16, len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


def bedrock_answer(blocks):
    events = [("messageStart", {"role": "assistant"})]
    for at, block in enumerate(blocks):
        index = {"contentBlockIndex": at}
        if isinstance(block, Text):
            deltas = [{"text": half} for half in halves(block.text)]
        else:
            start = {"toolUse": {"toolUseId": block.id or f"call_{at}", "name": block.name}}
            events.append(("contentBlockStart", index | {"start": start}))
            deltas = [{"toolUse": {"input": json.dumps(block.arguments)}}]
        events += [*(("contentBlockDelta", index | {"delta": delta}) for delta in deltas), ("contentBlockStop", index)]
    events.append(("messageStop", {"stopReason": "end_turn" if isinstance(blocks[-1], Text) else "tool_use"}))
    events.append(("metadata", {"usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}}))
    return 200, {"content-type": "application/vnd.amazon.eventstream"}, b"".join(_aws_event(*e) for e in events)


def bedrock_heard(body):
    yield from [("system", words(body["system"]))] if body.get("system") else ()
    for message in body["messages"]:
        for block in message["content"]:
            if "toolUse" in block:
                yield "call", block["toolUse"]["name"], block["toolUse"]["input"]
            elif "toolResult" in block:
                yield "result", words(block["toolResult"]["content"])
            elif "text" in block:
                yield message["role"], block["text"]


class Dialect(NamedTuple):
    settings: dict
    answer: Callable
    heard: Callable
    path: str = ""

    @contextmanager
    def serve(self, respond, **more):
        """Yields a `[models.NAME]` whose server answers with `respond(body)`."""
        with web_server(lambda request: respond(request.json)) as url:
            yield {"base_url": url + self.path, "api_key_env": KEY_VARIABLE, "retries": 0, **self.settings, **more}


def _direct(model, **more):
    return {"backend": "pydantic-ai", "model": model, **more}


DIALECTS = {
    "anthropic": Dialect({"backend": "anthropic"}, anthropic_answer, anthropic_heard),
    "chat": Dialect({"backend": "openai", "model": "gpt-4o"}, chat_answer, chat_heard, "/v1"),
    "responses": Dialect(
        {"backend": "openai", "model": "gpt-4o", "api": "responses"}, responses_answer, responses_heard, "/v1"
    ),
    "gemini": Dialect(_direct("google:gemini-3-flash-preview"), gemini_answer, gemini_heard),
    "vertex": Dialect(_direct("google-cloud:gemini-3-flash-preview"), gemini_answer, gemini_heard),
    "mistral": Dialect(_direct("mistral:mistral-large-latest"), chat_answer, chat_heard),
    "azure": Dialect(_direct("azure:gpt-4o", provider={"api_version": "2024-10-21"}), chat_answer, chat_heard),
    "bedrock": Dialect(
        _direct(
            "bedrock:us.anthropic.claude-sonnet-4-6",
            provider={"region_name": "us-east-1"},
            api_key_env=None,
            retries=None,
        ),
        bedrock_answer,
        bedrock_heard,
    ),
}


def open_section(section):
    [backend] = [each for each in (anthropic(), openai(), pydantic_ai()) if each.name == section["backend"]]
    return backend.open(msgspec.convert(section, backend.settings))
