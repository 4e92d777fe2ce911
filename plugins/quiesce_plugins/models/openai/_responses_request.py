"""A request in the form that the Responses API takes. The provider stores nothing, so each holds the whole history."""

from functools import partial

from quiesce.contracts.messages import Block, Image, Opaque, Text, ToolCall, ToolResult
from quiesce.contracts.model import Request
from quiesce.shared.backends import Answered, Conversations, WireTools

from ._settings import Settings
from ._wire import LONGEST_ID, Json, address, as_json, file_name, result_text


def new_conversations(provider: str) -> Conversations[Json]:
    return Conversations(partial(_assistant, provider), _user, LONGEST_ID)


def build(request: Request, items: list[Json], tools: WireTools, settings: Settings) -> Json:
    body: Json = {"model": settings.model, "input": items, "stream": True}
    body |= {"store": False, "include": ["reasoning.encrypted_content"]}
    instructions = request.instructions_with_schema().strip()
    if instructions:
        body["instructions"] = instructions
    # Strict mode, which is this API's default, would make every optional parameter required.
    if tools.specs:
        body["tools"] = [
            {"type": "function", "name": t.name, "description": t.description, "parameters": t.input_schema}
            | {"strict": False}
            for t in tools.specs
        ]
    schema = settings.enforced_schema(request)
    if schema:
        body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema, "strict": False}}
    if settings.max_tokens:
        body["max_output_tokens"] = settings.max_tokens
    if settings.effort:
        body["reasoning"] = {"effort": settings.effort}
    return body | {key: _merged(body.get(key), value) for key, value in settings.extra.items()}


def _merged(ours: object, extra: object) -> object:
    """This API nests its options, so `extra = { reasoning = { summary = "auto" } }` must not undo `effort`."""
    if isinstance(ours, dict) and isinstance(extra, dict):
        return ours | extra
    if isinstance(ours, list) and isinstance(extra, list):
        return ours + [each for each in extra if each not in ours]
    return extra


def _assistant(provider: str, blocks: list[Block]) -> list[Json]:
    items: list[Json] = []
    reasoned = False
    for block in blocks:
        if isinstance(block, Text) and block.text.strip():
            items.append({"type": "message", "role": "assistant", "content": block.text})
        elif isinstance(block, ToolCall):
            arguments = as_json(block.arguments)
            items.append({"type": "function_call", "call_id": block.id, "name": block.name, "arguments": arguments})
        elif not isinstance(block, Opaque) or block.provider != provider:
            continue
        elif "label" in block.block:
            if items and items[-1]["type"] == block.block["label"]["type"]:
                items[-1] = _labelled(items[-1], block.block["label"], reasoned)
        elif block.block["type"] != "reasoning":
            items.append(block.block)
        elif reasoned := bool(block.block.get("encrypted_content") or block.block.get("content")):
            items.append(block.block)  # one with neither could only be looked up, and nothing is stored
    while items and items[-1]["type"] == "reasoning":  # refused without the item that it led to
        items.pop()
    return items


def _labelled(item: Json, label: Json, reasoned: bool) -> Json:
    """An id ties an item to the reasoning before it, and is refused without that."""
    if not (reasoned and "id" in label):
        return item | {key: value for key, value in label.items() if key != "id"}
    if item["type"] == "message" and isinstance(text := item["content"], str):
        item = item | {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
    return item | label


def _user(answered: Answered, blocks: list[Block]) -> list[Json]:
    items: list[Json] = [
        {"type": "function_call_output", "call_id": call.id, "output": _output(result)} for call, result in answered
    ]
    parts = [block for block in blocks if isinstance(block, (Text, Image))]
    if parts or not items:
        items.append({"type": "message", "role": "user", "content": [*map(_part, parts or [Text("[no text]")])]})
    return items


def _output(result: ToolResult) -> str | list[Json]:
    media = [part for part in result.parts if isinstance(part, Image)]
    return [_part(Text(result_text(result))), *map(_part, media)] if media else result_text(result)


def _part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if not part.is_document:
        return {"type": "input_image", "image_url": address(part), "detail": "auto"}
    if part.data:
        return {"type": "input_file", "filename": file_name(part), "file_data": address(part)}
    return {"type": "input_file", "file_url": part.url}
