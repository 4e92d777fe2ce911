"""A conversation in the form that the Messages API accepts.

A session's log cannot be edited, so one block that the API refuses would end the session for good. Each is mended here,
from what comes before it alone, so that a longer conversation starts with the same bytes.
"""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from quiesce.contracts.messages import Block, Image, Message, Opaque, Text, Thinking, ToolCall, ToolResult

from ._settings import PROVIDER

Json = dict[str, Any]

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64
_REMEMBERED = 256
_IMAGE_STARTS = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}
_NO_RESULT = "interrupted: no result was recorded for this call, so its outcome is unknown"


def wire_name(name: str) -> str:
    """A tool's name or a call's id, changed only if the API would refuse it."""
    if 0 < len(name) <= _LONGEST_NAME and not _NOT_IN_A_NAME.search(name):
        return name
    return f"{_NOT_IN_A_NAME.sub('_', name)[: _LONGEST_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking")


@dataclass
class _Converted:
    """The start of a conversation, converted."""

    sent: list[Json] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    unanswered: list[tuple[str, str]] = field(default_factory=list)  # each call's own id, and the id it was sent under

    def plus(self, messages: list[Message]) -> "_Converted":
        sent, used, unanswered = [*self.sent], self.used, self.unanswered
        for role, run in groupby(filter(_is_sent, messages), key=lambda message: message.role):
            blocks = [block for message in run for block in message.content]
            if role == "assistant":
                used = {*used} if used is self.used else used
                content, unanswered = _assistant(blocks, used)
            else:
                content, unanswered = _user(blocks, unanswered), []
            sent.append({"role": role, "content": content})
        return _Converted(sent, used, unanswered)


class Conversations:
    """Converts only what a request adds to its conversation's last one. What it returns is shared: never edit it."""

    def __init__(self) -> None:
        # By how each starts: the messages converted and the one after, and what they became.
        self._known: dict[int, tuple[list[Message], _Converted]] = {}

    def to_wire(self, messages: list[Message]) -> list[Json]:
        key = hash(msgspec.json.encode(messages[:3]))  # the reply in it tells apart those with one prompt
        known, converted = self._known.pop(key, ([], _Converted()))
        if messages[: len(known)] != known:
            known, converted = [], _Converted()
        start = max(len(known) - 1, 0)
        settled = next((at for at in range(len(messages) - 1, start, -1) if _opens_a_run(messages, at)), start)
        converted = converted.plus(messages[start:settled])
        if settled:
            self._known[key] = messages[: settled + 1], converted
            if len(self._known) > _REMEMBERED:
                del self._known[next(iter(self._known))]
        return _finish(converted.plus(messages[settled:]))


def _opens_a_run(messages: list[Message], at: int) -> bool:
    """Whether nothing from here on can merge with what comes before."""
    return messages[at].role == "user" and messages[at - 1].role == "assistant" and _is_sent(messages[at - 1])


def _finish(converted: _Converted) -> list[Json]:
    sent = converted.sent
    if converted.unanswered:
        sent.append({"role": "user", "content": _user([], converted.unanswered)})
    if not sent or sent[0]["role"] != "user":
        sent.insert(0, {"role": "user", "content": _user([], [])})
    if sent[-1]["role"] == "assistant" and (last := sent[-1]["content"][-1]).get("type") == "text":
        sent[-1] = ending_in(sent[-1], text=last["text"].rstrip())
    return sent


def ending_in(message: Json, **fields: Any) -> Json:
    """A copy of a message, with these fields in its last block."""
    *blocks, last = message["content"]
    return {**message, "content": [*blocks, {**last, **fields}]}


def _is_sent(message: Message) -> bool:
    return message.role == "user" or bool(_assistant(message.content, set())[0])


def _assistant(blocks: list[Block], used: set[str]) -> tuple[list[Json], list[tuple[str, str]]]:
    content: list[Json] = []
    calls: list[tuple[str, str]] = []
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
            id = wire_name(block.id)
            while id in used:  # some providers number their calls from zero in each reply
                id = wire_name(f"{id}_{len(used)}")
            used.add(id)
            calls.append((block.id, id))
            content.append({"type": "tool_use", "id": id, "name": wire_name(block.name), "input": block.arguments})
    while content and is_thinking(content[-1]):
        content.pop()
    return content, calls


def _user(blocks: list[Block], calls: list[tuple[str, str]]) -> list[Json]:
    """One result for each call comes first, and then the rest."""
    results: dict[str, Json] = {}
    rest: list[Json] = []
    for block in blocks:
        if isinstance(block, (Text, Image)):
            rest += _media([block])
        elif isinstance(block, Opaque) and block.provider == PROVIDER and not is_thinking(block.block):
            rest.append(dict(block.block))
        elif isinstance(block, ToolResult):
            if id := next((sent for own, sent in calls if own == block.call_id and sent not in results), None):
                results[id] = _result(id, block)
            else:
                rest += [text("[the result of an earlier tool call]"), *_result("", block)["content"]]
    answers = [results.get(id) or _result(id, ToolResult(id, _NO_RESULT, is_error=True)) for _, id in calls]
    return [*answers, *rest] or [text("[no message]")]


def _result(id: str, result: ToolResult) -> Json:
    content = _media([Text(result.content)] if isinstance(result.content, str) else result.content)
    if result.is_error:  # an error may hold only text
        content = [block if block["type"] == "text" else text("[an image]") for block in content]
    block = {"type": "tool_result", "tool_use_id": id, "content": content or [text("[no output]")]}
    return {**block, "is_error": True} if result.is_error else block


def _media(blocks: Iterable[Text | Image]) -> list[Json]:
    return [
        text(block.text) if isinstance(block, Text) else _image(block)
        for block in blocks
        if isinstance(block, Image) or block.text.strip()
    ]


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
