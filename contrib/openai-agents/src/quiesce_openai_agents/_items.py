"""The Responses API's items beside our messages."""

import json
from typing import Any

from pydantic_core import to_jsonable_python

from quiesce.contracts.messages import Block, Image, Message, Text, Thinking, ToolCall, ToolResult

Item = dict[str, Any]


class _Items:
    name = "openai-agents"

    def to_ours(self, message: Item) -> Message | None:
        kind = message.get("type", "message")
        role = message.get("role")
        if kind == "message":
            return Message(role, [*_blocks(message["content"])]) if role in ("user", "assistant") else None
        if kind == "function_call":
            return Message("assistant", [call_of(message["call_id"], message["name"], message["arguments"])])
        if kind == "function_call_output":
            content = output if isinstance(output := message["output"], str) else _blocks(output)
            return Message("user", [ToolResult(message["call_id"], content)])
        thoughts = [*(message.get("summary") or ()), *(message.get("content") or ())] if kind == "reasoning" else []
        blocks: list[Block] = [Thinking(text)] if (text := "".join(each["text"] for each in thoughts)) else []
        return Message("assistant", blocks)  # a hosted tool's items are the model's too

    def from_ours(self, message: Message, called: dict[str, str]) -> list[Item]:
        if message.role == "assistant":
            said = [{"role": "assistant", "content": message.text}] if message.text else []
            return [*said, *map(_function_call, message.calls)]
        items: list[Item] = [
            {"type": "function_call_output", "call_id": block.call_id, "output": _content(block.parts)}
            for block in message.content
            if isinstance(block, ToolResult)
        ]
        content = _content([block for block in message.content if isinstance(block, Text | Image)])
        return [*items, {"role": "user", "content": content}] if content else items

    def system_part(self, message: Item) -> Item | None:
        return message if message.get("role") in ("system", "developer") else None

    def dump(self, messages: list[Item]) -> list[Any]:
        return [*to_jsonable_python(messages)]

    def load(self, data: list[Any]) -> list[Item]:
        return data


ITEMS = _Items()


def call_of(id: str, name: str, arguments: str) -> ToolCall:
    try:
        args = json.loads(arguments or "{}", parse_constant=str)
    except (ValueError, RecursionError):
        args = None
    return ToolCall(id, name, args) if isinstance(args, dict) else ToolCall(id, name, error="not a JSON object")


def _function_call(call: ToolCall) -> Item:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}


def _blocks(content: str | list[Item]) -> list[Text | Image]:
    if isinstance(content, str):
        return [Text(content)]
    return [block for part in content if (block := _block(part))]


def _block(part: Item) -> Text | Image | None:
    text = part.get("text") or part.get("refusal")
    if text:
        return Text(text)
    url = part.get("image_url") or part.get("file_data") or part.get("file_url")
    name = part.get("filename") or ""
    if not url:
        return None
    media_type, is_inline, data = url.removeprefix("data:").partition(";base64,")
    if is_inline:
        return Image(media_type, data, name=name)
    return Image("application/pdf" if part["type"] == "input_file" else "", url=url, name=name)


def _content(blocks: list[Text | Image]) -> str | list[Item]:
    if len(blocks) == 1 and isinstance(blocks[0], Text):
        return blocks[0].text
    return [
        {"type": "input_text", "text": block.text} if isinstance(block, Text) else file_item(block) for block in blocks
    ]


def file_item(file: Image) -> Item:
    url = file.url or f"data:{file.media_type or 'image/png'};base64,{file.data}"
    if not file.is_document:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if file.url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "file_data": url, "filename": file.name or "document.pdf"}
