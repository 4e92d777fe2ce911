"""What OpenAI's two APIs have in common."""

import mimetypes
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from quiesce.contracts.messages import Image, Text, ToolResult
from quiesce.contracts.model import Reply

Json = dict[str, Any]
Show = Callable[[str, str], None]

LONGEST_ID = 40


class Assembler(Protocol):
    """Puts a reply together from the events of its stream."""

    ended: bool  # the server has said that the reply is whole
    usage: dict[str, float] | None
    written: int  # characters so far, for an estimate where the server gives no usage

    def feed(self, event: object) -> None: ...

    def feed_whole(self, reply: Json) -> None:
        """A reply that was not streamed."""

    def finish(self, closed_properly: bool) -> Reply: ...


class StreamFailed(Exception):
    """An error in mid-stream. Its one argument is the error's JSON."""


def amounts(input: float, output: float, total: float, cache_read: float, cache_write: float) -> dict[str, float]:
    """`input` includes the cache's tokens. Some servers count thinking in the total alone, and bill it as output."""
    return {
        "input_tokens": max(input - cache_read - cache_write, 0),
        "output_tokens": max(output, total - input),
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
    }


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def address(media: Image) -> str:
    return media.url or f"data:{media.media_type};base64,{media.data}"


def file_name(document: Image) -> str:
    return document.name or f"document{mimetypes.guess_extension(document.media_type) or ''}"


def result_text(result: ToolResult) -> str:
    """The protocols have no flag for an error, so it is said in words."""
    text = "\n".join(part.text if isinstance(part, Text) else _placeholder(part) for part in result.parts)
    return ("Error: " if result.is_error else "") + (text if text.strip() else "[no output]")


def _placeholder(media: Image) -> str:
    return "[a document follows]" if media.is_document else "[an image follows]"
