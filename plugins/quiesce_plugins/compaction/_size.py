"""How much of a context things take. It is an estimate, which costs no request: four bytes of JSON a token."""

from collections.abc import Iterable

import msgspec

from quiesce.contracts.messages import Block, Image, Message, ToolResult

BYTES_A_TOKEN = 4
_IMAGE = 1600 * BYTES_A_TOKEN  # providers scale an image down to about this, whatever its bytes


def size_of(messages: list[Message]) -> int:
    encoded = msgspec.json.encode(messages)
    if b'"type":"image"' not in encoded:
        return len(encoded)
    return len(encoded) + sum(_IMAGE - len(image.data) for message in messages for image in _images(message.content))


def _images(blocks: Iterable[Block]) -> Iterable[Image]:
    for block in blocks:
        if isinstance(block, Image):
            yield block
        elif isinstance(block, ToolResult) and not isinstance(block.content, str):
            yield from _images(block.content)


def clip(text: str, size: int) -> str:
    """As much of a text's start as takes `size` bytes in JSON."""
    while (over := len(msgspec.json.encode(text))) > max(size, 2):
        text = text[: max(len(text) * size // over, 0)]
    return text
