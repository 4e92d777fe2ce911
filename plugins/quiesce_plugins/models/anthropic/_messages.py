"""A conversation in the form that the Messages API accepts."""

import base64
import re
from collections.abc import Iterable
from typing import Any

from quiesce import CallError
from quiesce.contracts.messages import Block, Image, Message, Opaque, Text, Thinking, ToolCall, ToolResult
from quiesce.shared.backends import Answered, Conversations

from ._settings import PROVIDER

Json = dict[str, Any]

_IMAGE_STARTS = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking")


def new_conversations() -> Conversations[Json]:
    return Conversations(_assistant, _user)


def to_wire(messages: list[Message], conversations: Conversations[Json]) -> list[Json]:
    sent = conversations.convert(messages)
    if sent[0]["role"] != "user":
        sent[:0] = _user([], [])
    if sent[-1]["role"] == "assistant" and (last := sent[-1]["content"][-1]).get("type") == "text":
        sent[-1] = ending_in(sent[-1], text=last["text"].rstrip())
    return sent


def ending_in(message: Json, **fields: Any) -> Json:
    """A copy of a message, with these fields in its last block."""
    *blocks, last = message["content"]
    return {**message, "content": [*blocks, {**last, **fields}]}


def _assistant(blocks: list[Block]) -> list[Json]:
    content: list[Json] = []
    for block in blocks:
        if isinstance(block, Text):
            content += _media([block])
        elif isinstance(block, Thinking) and block.provider == PROVIDER and block.signature:
            content.append({"type": "thinking", "thinking": block.text, "signature": block.signature})
        elif isinstance(block, Opaque) and block.provider == PROVIDER:
            content.append(dict(block.block))
        elif isinstance(block, Image):
            content.append(text("[an image]"))
        elif isinstance(block, ToolCall):
            content.append({"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments})
    while content and is_thinking(content[-1]):
        content.pop()
    return [{"role": "assistant", "content": content}] if content else []


def _user(answered: Answered, blocks: list[Block]) -> list[Json]:
    content = [_result(call.id, result) for call, result in answered]
    for block in blocks:
        if isinstance(block, (Text, Image)):
            content += _media([block])
        elif isinstance(block, Opaque) and block.provider == PROVIDER and not is_thinking(block.block):
            content.append(dict(block.block))
    return [{"role": "user", "content": content or [text("[no message]")]}]


def _result(id: str, result: ToolResult) -> Json:
    content = _media(result.parts)
    if result.is_error:  # an error may hold only text
        content = [block if block["type"] == "text" else text("[an image]") for block in content]
    block = {"type": "tool_result", "tool_use_id": id, "content": content or [text("[no output]")]}
    return {**block, "is_error": True} if result.is_error else block


def _media(blocks: Iterable[Text | Image]) -> list[Json]:
    content = []
    for block in blocks:
        if isinstance(block, Image):
            content.append(_document(block) if block.is_document else _image(block))
        elif block.text.strip():
            content.append(text(block.text))
    return content


def _document(document: Image) -> Json:
    if document.media_type != "application/pdf":
        image = _image(document)
        if image["type"] == "image" and document.data:  # an image under a vague label
            return image
        raise CallError(f"Claude reads PDFs and text, and no document of type {document.media_type}", retry=False)
    source = {"type": "base64", "media_type": document.media_type, "data": document.data}
    block = {"type": "document", "source": source if document.data else {"type": "url", "url": document.url}}
    return {**block, "title": document.name} if document.name else block


def _image(image: Image) -> Json:
    if not image.data and image.url.lower().startswith(("https://", "http://")):
        return {"type": "image", "source": {"type": "url", "url": image.url}}
    data = "".join((image.data or image.url.partition(";base64,")[2]).split())
    try:
        start = base64.b64decode(data[:16], validate=True)
    except ValueError:
        start = b""
    for media_type, pattern in _IMAGE_STARTS.items():  # the API refuses a label that the bytes contradict
        if re.match(pattern, start, re.DOTALL):
            return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
    return text("[an image was left out: it is not PNG, JPEG, GIF or WebP in base64, nor a web address]")
