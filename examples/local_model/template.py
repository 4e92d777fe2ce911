"""Tools for SmolLM2, whose own chat template has none: how a request is put to it, and how its calls are read."""

import json
import re
from typing import Any

Json = dict[str, Any]

OPENING = "<tool_call>"
STOPS: list[str] = []
_CALLS = re.compile(r"\s*<tool_call>(.*?)(?:</tool_call>.*)?", re.DOTALL)
_TOOLS = """You are an expert in calling functions. You have access to these tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>"""
# Given results inside tags, it calls the same tools again without end.
_RESULTS = "{results}\nNow answer in one plain sentence, without calling a function."


def prompt(messages: list[Json], tools: list[Json]) -> str:
    system = [_TOOLS.format(tools=json.dumps(tools))] if tools else []
    system += [_text(message) for message in messages if message["role"] == "system"]
    turns, results = [("system", "\n\n".join(system))] if system else [], []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            results.append(f"The function returned: {_text(message)}")
            if following.get("role") != "tool":
                turns.append(("user", _RESULTS.format(results="\n".join(results))))
                results = []
        elif message["role"] != "system":
            turns.append((message["role"], _text(message) + _written(message.get("tool_calls") or [])))
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


def _text(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        raise ValueError("unsupported content type: this model reads only text")
    return content.replace("<|", "< |")  # or a message could end its own turn


def _written(calls: list[Json]) -> str:
    functions = [call["function"] for call in calls]
    listed = [{"name": each["name"], "arguments": json.loads(each["arguments"])} for each in functions]
    return f"{OPENING}{json.dumps(listed)}</tool_call>" if calls else ""


def before_the_call(reply: str) -> str:
    """The text that is certain to be no part of a call. A reply is either calls or text."""
    return "" if OPENING.startswith(reply.lstrip()[: len(OPENING)]) else reply


def read_calls(reply: str) -> list[Json]:
    """As the `tool_calls` of a chunk. There are none unless the reply is well-formed calls: nothing is repaired."""
    if not (found := _CALLS.fullmatch(reply)):
        return []
    try:
        listed = json.loads(found[1])
        functions = [
            {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}
            for call in (listed if isinstance(listed, list) else [listed])
        ]
    except (ValueError, TypeError, KeyError):
        return []
    return [{"index": at, "id": f"call_{at}", "type": "function", "function": f} for at, f in enumerate(functions)]
