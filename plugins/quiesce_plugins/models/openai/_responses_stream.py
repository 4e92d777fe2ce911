"""Puts a reply together from the events of the Responses API. Deltas are only shown: each item comes again, whole."""

import secrets
from typing import Any

import msgspec

from quiesce import CallError
from quiesce.contracts.messages import Block, Message, Opaque, Text, Thinking
from quiesce.contracts.model import Reply, Stop
from quiesce.shared.backends import WireTools, malformed

from ._wire import Json, Show, StreamFailed, amounts

_SHOWN = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
}
_NO_REASON = {"message": "the response failed"}
_READ = ("message", "function_call", "reasoning")
_INCOMPLETE: dict[str | None, Stop] = {
    "max_output_tokens": "max_tokens",
    "max_messages": "max_tokens",
    "reasoning_deadline_exceeded": "max_tokens",
    "content_filter": "refusal",
}


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int | None = None
    input_tokens_details: _Details | None = None

    def amounts(self) -> dict[str, float]:
        details = self.input_tokens_details or _Details()
        read = details.cached_tokens or 0
        written = details.cache_write_tokens or 0
        return amounts(self.input_tokens, self.output_tokens, self.total_tokens or 0, read, written)


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    output: list[Json] | None = None
    usage: _Usage | None = None
    error: Json | None = None
    incomplete_details: _Incomplete | None = None


class _Event(msgspec.Struct):
    type: str = ""
    delta: object = None
    summary_index: int = 0
    item: Json | None = None
    response: _Response | None = None


class _Part(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class ResponsesAssembler:
    def __init__(self, show: Show, tools: WireTools, provider: str) -> None:
        self.ended = False
        self.usage: dict[str, float] | None = None
        self.written = 0
        self._show = show
        self._tools = tools
        self._provider = provider
        self._items: list[Json] = []
        self._incomplete: _Incomplete | None = None
        self._refused = False

    def feed(self, event: object) -> None:
        try:
            read = msgspec.convert(event, _Event)
        except msgspec.ValidationError as error:
            raise malformed(str(error)) from None
        response = read.response or _Response()
        if response.usage:
            self.usage = response.usage.amounts()
        if isinstance(read.delta, str) and read.delta:
            self.written += len(read.delta)
            if read.type in _SHOWN:
                self._show(_SHOWN[read.type], read.delta)
        elif read.type == "response.reasoning_summary_part.added" and read.summary_index:
            self._show("thinking", "\n\n")
        elif read.type == "response.output_item.done" and read.item:
            self._items.append(read.item)
        elif read.type in ("error", "response.failed"):
            raise StreamFailed(_error_in(event) if read.type == "error" else response.error or _NO_REASON)
        elif read.type in ("response.completed", "response.incomplete"):
            self.ended = True
            if len(response.output or ()) > len(self._items):  # a server may give some only here
                self._items = response.output or []
            if read.type == "response.incomplete":
                self._incomplete = response.incomplete_details or _Incomplete()

    def feed_whole(self, reply: Json) -> None:
        if reply.get("output") is None and not reply.get("error"):
            raise malformed("a reply has no output")
        self.feed({"type": f"response.{reply.get('status') or 'completed'}", "response": reply})

    def finish(self, closed_properly: bool) -> Reply:
        if not self.ended:
            raise malformed("it ended before the reply did")
        reasoned = any(item.get("type") == "reasoning" for item in self._items)
        message = Message("assistant", [block for item in self._items for block in self._blocks(item, reasoned)])
        if self._incomplete:
            if self._incomplete.reason not in _INCOMPLETE:
                raise CallError(f'the model stopped with the reason "{self._incomplete.reason}"')
            return Reply(message, _INCOMPLETE[self._incomplete.reason])
        if self._refused:
            return Reply(message, "refusal")
        return Reply(message, "tool_calls" if message.calls else "end")

    def _blocks(self, whole: Json, reasoned: bool) -> list[Block]:
        try:
            item = msgspec.convert(whole, _Item) if whole.get("type") in _READ else None
        except msgspec.ValidationError as error:
            raise malformed(str(error)) from None
        if item is None:  # such as a search that the provider ran itself
            return [Opaque(self._provider, whole)] if "type" in whole else []
        if item.type == "reasoning":
            thinking = "\n\n".join(part.text for part in item.content or item.summary or () if part.text)
            kept = Opaque(self._provider, whole)
            return [Thinking(thinking, provider=self._provider), kept] if thinking else [kept]
        block = self._text(item) if item.type == "message" else self._call(item)
        if not block:
            return []
        label = {key: whole[key] for key in (("id", "phase") if reasoned else ("phase",)) if whole.get(key)}
        return [block, Opaque(self._provider, {"label": {"type": item.type, **label}})] if label else [block]

    def _text(self, item: _Item) -> Block | None:
        self._refused |= any(part.refusal for part in item.content or ())
        text = "".join(part.text or part.refusal or "" for part in item.content or ())
        return Text(text) if text else None

    def _call(self, item: _Item) -> Block:
        if not item.name:
            raise malformed("a call has no name")
        return self._tools.call(item.call_id or f"call_{secrets.token_hex(8)}", item.name, item.arguments or "")


def _error_in(event: Any) -> Json:
    """Its `type` is the event's own, and says nothing of the error."""
    return {key: value for key, value in event.items() if key != "type"}
