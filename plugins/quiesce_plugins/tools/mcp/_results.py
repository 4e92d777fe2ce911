"""A result has blocks of content and a typed part, which may repeat each other in whole, in part, or not at all."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
from mcp import types

from quiesce.contracts.messages import Image, Text
from quiesce.lowlevel import decode_text
from quiesce.shared.documents import LARGEST_DOCUMENT, document, document_type

_TEXTUAL = re.compile(r"text/|.*[/+](json|xml|yaml)\b")
_LONG = 80  # characters of a text that is worth not repeating


def for_a_program(result: types.CallToolResult, is_typed: bool) -> Any:
    content = value_of(result.content)
    if result.structured_content is not None and (is_typed or isinstance(content, str)):
        return result.structured_content
    return content


def for_a_model(result: types.CallToolResult) -> Any:
    """All of it, and nothing twice."""
    typed = result.structured_content
    named = [part for block in result.content for part in _named(block)]
    if typed is None:
        return _joined(named)
    nodes = list(_nodes(typed))
    parts = [part for part in named if not (isinstance(part, Text) and _is_among(part.text, nodes))]
    if not parts:
        return typed
    if any(isinstance(part, Text) and _quotes(part.text, typed) for part in parts):
        return _joined(parts)
    above = [part.text if isinstance(part, Text) else part.data for part in parts]
    above += [_data(block) for block in result.content]
    return _joined([*parts, Text(msgspec.json.encode(_without(typed, above)).decode())])


def as_text(result: types.CallToolResult) -> str:
    whole = for_a_model(result)
    if isinstance(whole, list) and all(isinstance(part, Text | Image) for part in whole):
        return "\n".join(part.text if isinstance(part, Text) else f"[{part.media_type} content]" for part in whole)
    return whole if isinstance(whole, str) else msgspec.json.encode(whole).decode()


def value_of(content: list[Any]) -> str | list[Text | Image]:
    return _joined([*map(_part, content)])


def _joined(parts: list[Text | Image]) -> str | list[Text | Image]:
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _named(block: Any) -> Iterator[Text | Image]:
    """A document carries its name. Any other resource is given its address."""
    part = _part(block)
    if isinstance(block, types.EmbeddedResource) and not (isinstance(part, Image) and part.name):
        yield Text(f"[resource {block.resource.uri}]")
    yield part


def _nodes(value: Any) -> Iterator[Any]:
    yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nodes(inner)


def _is_among(text: str, nodes: list[Any]) -> bool:
    with suppress(ValueError, RecursionError):
        return text in nodes or json.loads(text) in nodes
    return not text.strip()


def _quotes(text: str, typed: Any) -> bool:
    """Whether the typed part stands in a text as JSON, after some words or in a fence."""
    with suppress(ValueError, RecursionError):
        return bool(
            json.JSONDecoder().raw_decode(text, text.index("[" if isinstance(typed, list) else "{"))[0] == typed
        )
    return False


def _without(value: Any, above: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(inner, above) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without(item, above) for item in value]
    is_repeated = isinstance(value, str) and len(value) >= _LONG and any(value in each for each in above)
    return "[as above]" if is_repeated else value


def _data(block: Any) -> str:
    block = getattr(block, "resource", block)
    return str(getattr(block, "data", None) or getattr(block, "blob", ""))


def _part(block: Any) -> Text | Image:
    if isinstance(block, types.EmbeddedResource):
        return _part(block.resource)
    if isinstance(block, (types.TextContent, types.TextResourceContents)):
        return Text(block.text)
    if isinstance(block, types.ResourceLink):
        return Text(" ".join(filter(None, [f"[resource {block.name}: {block.uri}]", block.description])))
    media_type = getattr(block, "mime_type", None) or "binary"
    data = _data(block)
    if media_type.startswith("image/") and not _TEXTUAL.match(media_type):
        return Image(media_type, data)
    name = unquote(str(getattr(block, "uri", "")))
    kind = document_type(name, getattr(block, "mime_type", None) or "")
    size = len(data) * 3 // 4
    if kind and 0 < size <= LARGEST_DOCUMENT:
        return document(base64.b64decode(data), kind, name)
    if _TEXTUAL.match(media_type):
        return Text(decode_text(base64.b64decode(data), "replace"))
    return Text(f"[{media_type} content of about {size} bytes was left out]")
