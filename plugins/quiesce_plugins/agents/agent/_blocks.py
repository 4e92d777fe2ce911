"""A prompt that is a list of blocks, as we write them or as Anthropic's API does."""

from typing import Any
from urllib.parse import urlsplit

from quiesce import InvalidInput, convert
from quiesce.contracts.documents import document_type
from quiesce.contracts.messages import Block, Image, Text


def read_blocks(items: list[dict[str, Any]]) -> list[Block]:
    blocks: list[Block] = convert([_as_ours(item) for item in items], list[Text | Image])
    if any(isinstance(block, Image) and not (block.data or block.url) for block in blocks):
        raise InvalidInput('an image or a document in the prompt needs "data", in base64, or a "url"')
    return blocks


def _as_ours(item: dict[str, Any]) -> dict[str, Any]:
    source = item["source"] if isinstance(item.get("source"), dict) else {}
    block = source | item
    if block["type"] != "document":
        return block
    if source.get("type") == "text":
        return {"type": "text", "text": source.get("data")}
    name = block.get("name") or block.get("title") or ""
    by_name = document_type(str(name)) or document_type(urlsplit(str(block.get("url", ""))).path)
    media_type = block.get("media_type") or by_name or "application/pdf"
    return block | {"type": "image", "name": name, "media_type": media_type}
