"""A request in the form that Chat Completions takes, changed where a server would refuse it."""

import hashlib
import re
from itertools import groupby
from typing import Any

import msgspec

from quiesce.contracts.messages import Block, Image, Message, Opaque, Text, ToolCall, ToolResult
from quiesce.contracts.model import Request

from ._settings import Settings

Json = dict[str, Any]

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_ID = 40
_NO_RESULT = "interrupted: no result was recorded for this call, so its outcome is unknown"


def wire_name(name: str, longest: int = 64) -> str:
    if 0 < len(name) <= longest and not _NOT_IN_A_NAME.search(name):
        return name
    return f"{_NOT_IN_A_NAME.sub('_', name)[: longest - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def build(request: Request, settings: Settings) -> Json:
    body: Json = {"model": settings.model, "stream": True, "stream_options": {"include_usage": True}}
    instructions = request.instructions
    if (schema := request.output_schema) is not None:
        # Said in words too, since some servers ignore the format, and others enforce it without showing it.
        instructions += f"\n\nGive your final answer as JSON alone, fitting this schema: {_json(schema)}"
        if settings.output == "json_schema" and schema.get("type") == "object":
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    system = [{"role": "system", "content": instructions.strip()}] if instructions.strip() else []
    body["messages"] = system + _messages(request.messages, settings.provider)
    if request.tools:
        functions = [
            {"name": wire_name(tool.name), "description": tool.description, "parameters": tool.input_schema}
            for tool in request.tools
        ]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    if settings.max_tokens:  # OpenAI has renamed it, and other servers know only the old name
        renamed = "//api.openai.com" in (settings.base_url or "//api.openai.com")
        body["max_completion_tokens" if renamed else "max_tokens"] = settings.max_tokens
    if settings.effort:
        body["reasoning_effort"] = settings.effort
    return body | settings.extra


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _messages(messages: list[Message], provider: str) -> list[Json]:
    sent: list[Json] = []
    used: set[str] = set()
    unanswered: list[tuple[str, str]] = []  # each call's own id, and the id that it was sent under
    said = (each for each in messages if each.role == "user" or each.text.strip() or each.calls)
    for role, run in groupby(said, key=lambda message: message.role):
        blocks = [block for message in run for block in message.content]
        if role == "assistant":
            message, unanswered = _assistant(blocks, used, provider)
            sent.append(message)
        else:
            sent += _user(blocks, unanswered)
            unanswered = []
    return sent + (_user([], unanswered) if unanswered or not sent else [])


def _assistant(blocks: list[Block], used: set[str], provider: str) -> tuple[Json, list[tuple[str, str]]]:
    own = [block.block for block in blocks if isinstance(block, Opaque) and block.provider == provider]
    message: Json = {"role": "assistant", "content": Message("assistant", blocks).text}
    ids = []
    for call in (block for block in blocks if isinstance(block, ToolCall)):
        id = wire_name(call.id, _LONGEST_ID)
        while id in used:  # some servers number their calls from zero in each reply
            id = wire_name(f"{id}_{len(used)}", _LONGEST_ID)
        used.add(id)
        ids.append((call.id, id))
        function = {"name": wire_name(call.name), "arguments": _json(call.arguments)}
        signed = next(({"extra_content": each["extra_content"]} for each in own if each["call"] == call.id), {})
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function, **signed})
    return message, ids


def _user(blocks: list[Block], calls: list[tuple[str, str]]) -> list[Json]:
    """One result for each call comes first. A result holds only text, so its images follow as the user's."""
    results: dict[str, str] = {}
    rest: list[Text | Image] = []
    for block in blocks:
        if isinstance(block, (Text, Image)):
            rest.append(block)
        elif isinstance(block, ToolResult):
            parts: list[Text | Image] = [Text(block.content)] if isinstance(block.content, str) else block.content
            if id := next((sent for own, sent in calls if own == block.call_id and sent not in results), None):
                text = "\n".join(part.text if isinstance(part, Text) else "[an image follows]" for part in parts)
                results[id] = ("Error: " if block.is_error else "") + (text if text.strip() else "[no output]")
                parts = [part for part in parts if isinstance(part, Image)]
            rest += parts
    sent: list[Json] = [{"role": "tool", "tool_call_id": id, "content": results.get(id, _NO_RESULT)} for _, id in calls]
    texts = [part.text for part in rest if isinstance(part, Text)]
    if len(texts) < len(rest):
        sent.append({"role": "user", "content": [*map(_part, rest)]})
    elif texts or not sent:
        sent.append({"role": "user", "content": "\n\n".join(texts) or "[no text]"})
    return sent


def _part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": part.url or f"data:{part.media_type};base64,{part.data}"}}
