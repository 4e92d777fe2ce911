"""A turn's ending as the result of a client's call."""

from typing import Any
from urllib.parse import quote

import msgspec
from mcp import types

from quiesce import Committed, Failed, InvalidInput, convert
from quiesce.contracts.agent import Answer
from quiesce.contracts.messages import Image, Text


def result_of(ending: Committed | Failed, is_agent: bool) -> types.CallToolResult:
    if isinstance(ending, Failed):
        return error_result(ending.error)
    if is_agent and "stop" in ending.result and (answer := convert(ending.result, Answer)).shortfall:
        return error_result(answer.as_failure())
    return _result(ending.result.get("output", ending.result["text"]) if is_agent else ending.result)


def error_result(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _result(value: Any) -> types.CallToolResult:
    blocks = _images(value)
    if blocks:
        return types.CallToolResult(content=blocks)
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    structured: dict[str, Any] = {"structured_content": value} if isinstance(value, dict) else {}
    return types.CallToolResult(content=[types.TextContent(text=text)], **structured)


def _images(value: Any) -> list[Any]:
    """The blocks of a result that holds an image or a document, and nothing for any other."""
    items = value if isinstance(value, list) else [value]
    try:
        blocks: list[Text | Image] = convert(items, list[Text | Image])
    except InvalidInput:
        return []
    images = [block for block in blocks if isinstance(block, Image)]
    if not images or not all(image.data for image in images) or msgspec.to_builtins(blocks) != items:
        return []
    return [*map(_content, blocks)]


def _content(block: Text | Image) -> Any:
    if isinstance(block, Text):
        return types.TextContent(text=block.text)
    if not block.is_document:
        return types.ImageContent(data=block.data, mime_type=block.media_type)
    uri = f"attachment:///{quote(block.name)}"
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=block.media_type, blob=block.data)
    )
