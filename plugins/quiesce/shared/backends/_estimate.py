"""Counting tokens where a provider gives no count, so that budgets still hold."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from quiesce.contracts.messages import Image, ToolResult
from quiesce.contracts.model import Request

_BYTES_A_TOKEN = 4
_MEDIA_TOKENS = 1000
_MEDIA = re.compile(rb'"data:[^";]*;base64,[^"]*"')
_SIGNED = re.compile(rb'"(encrypted_content|signature|data)":"[^"]{200,}"')


def tokens_of(characters: int) -> int:
    return -(-characters // _BYTES_A_TOKEN)


def estimate_body(body: Mapping[str, Any]) -> int:
    """The input tokens of a request in the form of one of OpenAI's APIs."""
    prompt = msgspec.json.encode([body[key] for key in ("instructions", "input", "messages", "tools") if key in body])
    text, media = _MEDIA.subn(b"", prompt)
    return len(_SIGNED.sub(b"", text)) // _BYTES_A_TOKEN + media * _MEDIA_TOKENS


def estimate_tokens(request: Request) -> int:
    blocks = [block for message in request.messages for block in message.content]
    parts = [part for block in blocks for part in (block.parts if isinstance(block, ToolResult) else [block])]
    words = [part for part in parts if not isinstance(part, Image)]
    size = len(msgspec.json.encode([request.instructions_with_schema(), request.tools, words]))
    return size // _BYTES_A_TOKEN + (len(parts) - len(words)) * _MEDIA_TOKENS


def estimate_usage(request: Request, written: int) -> dict[str, float]:
    """For a reply of so many characters."""
    return {"input_tokens": estimate_tokens(request), "output_tokens": tokens_of(written)}
