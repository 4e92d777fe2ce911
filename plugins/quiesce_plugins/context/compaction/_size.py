"""How much of a context things take. It is an estimate, which costs no request: four bytes of JSON a token."""

from collections.abc import Iterable
from typing import Any

import msgspec

from quiesce.contracts.messages import Block, Image, Message, ToolResult
from quiesce.contracts.model import Request

from ._pages import count_pages

BYTES_A_TOKEN = 4
_IMAGE = 1600 * BYTES_A_TOKEN  # providers scale an image down to about this, whatever its bytes
_PAGE = 2000 * BYTES_A_TOKEN  # providers read a PDF's page as its text and an image
_GAUGED_SESSIONS = 1024
_encode = msgspec.json.Encoder().encode


class _Reading(msgspec.Struct, frozen=True):
    rest: tuple[Any, ...] = ()
    fixed: int = 0
    length: int = 0
    first: Message | None = None
    last: Message | None = None
    size: int = 0

    def starts(self, messages: list[Message]) -> bool:
        """A conversation only grows, until a compaction or a fresh read of the log replaces its first message."""
        return 0 < self.length < len(messages) and messages[0] is self.first and messages[self.length - 1] == self.last


class Gauge:
    """Measures only what a session's request adds to its last one, so a step costs the same however long it is."""

    def __init__(self) -> None:
        self._readings: dict[str, _Reading] = {}

    def measure(self, session: str, request: Request) -> tuple[int, int]:
        """The size of all but the messages, and the size of those."""
        messages = request.messages
        rest = (request.instructions, request.tools, request.output_schema)
        # Failing its own, another session's reading likely has the same instructions and tools.
        known = self._readings.pop(session, None) or next(reversed(self._readings.values()), _Reading())
        fixed = known.fixed if rest == known.rest else len(_encode(msgspec.structs.replace(request, messages=[])))
        size = known.size + size_of(messages[known.length :]) - 1 if known.starts(messages) else size_of(messages)
        if messages:
            self._readings[session] = _Reading(rest, fixed, len(messages), messages[0], messages[-1], size)
        if len(self._readings) > _GAUGED_SESSIONS:
            del self._readings[next(iter(self._readings))]
        return fixed, size


def size_of(messages: list[Message]) -> int:
    encoded = _encode(messages)
    if encoded.find(b'"type":"image"') < 0:
        return len(encoded)
    images = [image for message in messages for image in _images(message.content)]
    return len(encoded) + sum(_as_read(image) - len(image.data) for image in images)


def _as_read(image: Image) -> int:
    pages = count_pages(image.data) if image.media_type == "application/pdf" else 0
    return pages * _PAGE or _IMAGE


def _images(blocks: Iterable[Block]) -> Iterable[Image]:
    for block in blocks:
        if isinstance(block, Image):
            yield block
        elif isinstance(block, ToolResult) and not isinstance(block.content, str):
            yield from _images(block.content)


def clip(text: str, size: int) -> str:
    """As much of a text's start as takes `size` bytes in JSON."""
    while (over := len(_encode(text))) > max(size, 2):
        text = text[: max(len(text) * size // over, 0)]
    return text
