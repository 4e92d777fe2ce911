"""Streams that real providers sent, served again on loopback to their real SDKs.

What each holds is read here from its events alone, and then looked for in the reply and in the next request.
"""

import base64
import json
from typing import NamedTuple

import msgspec
import pytest

from quiesce.contracts.messages import Message, Text, Thinking, ToolResult
from quiesce.contracts.model import Reply, Request
from tests.plugins.models.dialects import DIALECTS, SSE, Heard, open_section, words
from tests.support import shared_data


class Holds(NamedTuple):
    text: str
    thinking: str
    calls: list
    input: int  # cached tokens too
    output: int
    goes_back: list  # values that the next request must hold


def anthropic(events):
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    starts = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    totals = [events[0]["message"]["usage"], *(each["usage"] for each in events if each["type"] == "message_delta")]
    usage = {name: max(each[name] for each in totals) for name in totals[0] if name.endswith("_tokens")}
    read = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    back = [each["signature"] for each in deltas if "signature" in each]
    back += [each for each in starts if each["type"].endswith("_result")]
    text, thinking = ("".join(each.get(kind, "") for each in deltas) for kind in ("text", "thinking"))
    return Holds(text, thinking, [], read, usage["output_tokens"], back)


def chat(events):
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    text = "".join(words(delta.get("content")) for delta in deltas)
    listed = [part for delta in deltas if isinstance(delta.get("content"), list) for part in delta["content"]]
    fields = {name: "".join(each.get(name) or "" for each in deltas) for name in ("reasoning", "reasoning_content")}
    thinking = "".join([*fields.values(), *(words(part.get("thinking")) for part in listed)])
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
        call = calls.setdefault(piece["index"], [piece["function"].get("name"), ""])
        call[1] += piece["function"]["arguments"]
    details = [detail for delta in deltas for detail in delta.get("reasoning_details") or ()]
    back = [value for detail in details if (value := detail.get("signature") or detail.get("data"))]
    back += [thinking] if thinking else []
    usage = [found for event in events if (found := event.get("usage") or event.get("x_groq", {}).get("usage"))][-1]
    made = [(name, json.loads(arguments)) for name, arguments in calls.values()]
    return Holds(text, thinking, made, usage["prompt_tokens"], usage["completion_tokens"], back)


def responses(events):
    text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    thought = ("response.reasoning_text.done", "response.reasoning_summary_text.done")
    thinking = "\n\n".join(event["text"] for event in events if event["type"] in thought)
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    back = [
        item for item in items if item["type"] != "message" and (item.get("encrypted_content") or item.get("content"))
    ]
    back += [item["phase"] for item in items if item.get("phase")]
    usage = events[-1]["response"]["usage"]
    return Holds(text, thinking, [], usage["input_tokens"], usage["output_tokens"], back)


def gemini(events):
    parts = [part for event in events for each in event["candidates"] for part in each["content"].get("parts", ())]
    text, thinking = (words([p for p in parts if p.get("thought", False) is thought]) for thought in (False, True))
    calls = [(part["functionCall"]["name"], part["functionCall"]["args"]) for part in parts if "functionCall" in part]
    signatures = [base64.b64decode(part["thoughtSignature"]) for part in parts if "thoughtSignature" in part]
    usage = events[-1]["usageMetadata"]
    read = usage["promptTokenCount"] + usage.get("toolUsePromptTokenCount", 0)
    back = [base64.urlsafe_b64encode(each).decode() for each in signatures]
    return Holds(text, thinking, calls, read, usage["totalTokenCount"] - read, back)


def values(value):
    yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from values(inner)


@pytest.mark.parametrize(("read", "count"), [(anthropic, 10), (chat, 32), (responses, 17), (gemini, 15)])
async def test_each_stream_gives_what_it_holds_and_the_next_request_sends_back_what_is_needed(read, count):
    rows = [json.loads(line) for line in shared_data("recorded/streams.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["api"] == read.__name__]
    assert len(rows) == count
    dialect, bodies, answers = DIALECTS[read.__name__], [], []

    def respond(body):
        bodies.append(body)
        return answers.pop(0)

    with dialect.serve(respond) as section:
        async with open_section(section) as model:
            for row in rows:
                lines = [line[5:] for line in row["body"].splitlines() if line.startswith("data:")]
                holds = read([json.loads(line) for line in lines if "[DONE]" not in line[:8]])
                answers[:] = [(200, SSE, row["body"]), dialect.answer([Text("ok")])]
                prompt = Message("user", [Text(row["id"])])
                reply = await model.reply(Request([prompt]), heard := Heard())
                message = msgspec.json.decode(msgspec.json.encode(reply), type=Reply).message  # as a log keeps it
                thinking = [block.text for block in message.content if isinstance(block, Thinking)]
                assert message.text == heard.pieces["text"] == holds.text, row["id"]
                assert "".join(thinking) == heard.pieces["thinking"] == holds.thinking, row["id"]
                assert [(call.name, call.arguments) for call in message.calls] == holds.calls, row["id"]
                assert (reply.stop == "tool_calls") == bool(holds.calls), row["id"]
                assert heard.usage.pop("output_tokens") == holds.output, row["id"]
                assert sum(heard.usage.values()) == holds.input, row["id"]

                results = [ToolResult(call.id, "done") for call in message.calls]
                await model.reply(Request([prompt, message, Message("user", results or [Text("go on")])]), Heard())
                sent = [*values(bodies[-1])]
                assert not [value for value in holds.goes_back if value not in sent], row["id"]
