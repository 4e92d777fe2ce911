"""How a request is put to SmolLM3, and how its calls are read. Its own chat template leaves out earlier calls."""

import json
import re
from typing import Any

Json = dict[str, Any]

OPENING = "<tool_call>"
STOPS = ["</tool_call>"]  # after one call it would make up the result, and go on from there
_CALL = re.compile(r"(.*?)<tool_call>(.*?)(?:</tool_call>.*)?", re.DOTALL)
_NO_THINKING = "<think>\n\n</think>\n"
_SYSTEM = "## Metadata\n\nReasoning Mode: /no_think\n\n## Custom Instructions\n\n{instructions}\n\n"
_TOOLS = """### Tools

These functions can be called:

<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON within <tool_call></tool_call> tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>

"""


def prompt(messages: list[Json], tools: list[Json]) -> str:
    instructions = [_text(message) for message in messages if message["role"] == "system"]
    system = _SYSTEM.format(instructions="\n\n".join(instructions) or "You are a helpful assistant.")
    if tools:
        system += _TOOLS.format(tools="\n".join(json.dumps(tool.get("function", tool)) for tool in tools))
    turns = [("system", system)]
    for message in messages:
        if message["role"] == "tool":
            turns.append(("user", f"<tool_response>\n{_text(message)}\n</tool_response>"))
        elif message["role"] == "assistant":
            calls = "\n".join(map(_written, message.get("tool_calls") or []))
            turns.append(("assistant", _NO_THINKING + _text(message) + calls))
        elif message["role"] != "system":
            turns.append((message["role"], _text(message)))
    said = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return f"{said}<|im_start|>assistant\n{_NO_THINKING}"


def _text(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        raise ValueError("unsupported content type: this model reads only text")
    return content.replace("<|", "< |")  # or a message could end its own turn


def _written(call: Json) -> str:
    function = call["function"]
    written = json.dumps({"name": function["name"], "arguments": json.loads(function["arguments"])})
    return f"{OPENING}\n{written}\n</tool_call>"


def before_the_call(reply: str) -> str:
    """The text that is certain to be no part of a call."""
    text = reply.partition(OPENING)[0]
    started = next((length for length in range(len(OPENING), 0, -1) if text.endswith(OPENING[:length])), 0)
    return text[: len(text) - started]


def read_calls(reply: str) -> list[Json]:
    """As the `tool_calls` of a chunk. There are none unless the reply has a well-formed call: nothing is repaired."""
    found = _CALL.fullmatch(reply)
    if not found:
        return []
    try:
        call = json.loads(found[2])
        function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))}
    except (ValueError, TypeError, KeyError):
        return []
    return [{"index": 0, "id": "call_0", "type": "function", "function": function}]
