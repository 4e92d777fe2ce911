"""How much of a context things take. It is an estimate, which costs no request: four bytes of JSON a token."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from quiesce.contracts.messages import Block, Image, Message, ToolResult
from quiesce.contracts.model import Request

BYTES_A_TOKEN = 4
_IMAGE = 1600 * BYTES_A_TOKEN  # providers scale an image down to about this, whatever its bytes
_GAUGED_SESSIONS = 256
_encode = msgspec.json.Encoder().encode


class _Reading(NamedTuple):
    rest: tuple[Any, ...]
    messages: list[Message]
    sizes: tuple[int, int]


class Gauge:
    """Measures only what a session's request adds to its last one, so a step costs the same however long it is."""

    def __init__(self) -> None:
        self._last: dict[str, _Reading] = {}

    def measure(self, session: str, request: Request) -> tuple[int, int]:
        """The size of all but the messages, and the size of those."""
        messages, rest = request.messages, (request.instructions, request.tools, request.output_schema)
        last = self._last.pop(session, None) or self._newest()
        # Both comparisons mostly meet the very same objects, which is quick.
        fixed = last.sizes[0] if rest == last.rest else len(_encode(msgspec.structs.replace(request, messages=[])))
        if 0 < (known := len(last.messages)) < len(messages) and messages[:known] == last.messages:
            size = last.sizes[1] + size_of(messages[known:]) - 1
        else:
            size = size_of(messages)
        self._last[session] = _Reading(rest, [*messages], (fixed, size))
        if len(self._last) > _GAUGED_SESSIONS:
            del self._last[next(iter(self._last))]
        return fixed, size

    def _newest(self) -> _Reading:
        """Another session's, which likely has the same instructions and tools."""
        return next(reversed(self._last.values()), None) or _Reading((), [], (0, 0))


def size_of(messages: list[Message]) -> int:
    encoded = _encode(messages)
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
    while (over := len(_encode(text))) > max(size, 2):
        text = text[: max(len(text) * size // over, 0)]
    return text
