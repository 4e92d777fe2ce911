"""Puts a reply together from its chunks. Compatible servers differ most in how they stream calls."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from quiesce import CallError
from quiesce.contracts.messages import Block, Message, Opaque, Text, Thinking, ToolCall
from quiesce.contracts.model import Reply, Stop


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None  # Gemini's signature of its thinking, which it wants back


class _Delta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


@dataclass
class _Call:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""
    extra_content: Any = None


def malformed(why: str) -> CallError:
    return CallError(f"the model's stream is malformed: {why}")


class Assembler:
    def __init__(self, output: Callable[[str, str], None], names: Mapping[str, str], provider: str) -> None:
        self._output, self._names, self._provider = output, names, provider
        self._pieces: dict[str, list[str]] = {"text": [], "thinking": []}
        self._calls: list[_Call] = []
        self._usage: _Usage | None = None
        self._refused = False
        self.finish_reason: str | None = None

    def feed(self, event: object) -> None:
        try:
            chunk = msgspec.convert(event, _Chunk)
        except msgspec.ValidationError as error:
            raise malformed(str(error)) from None
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or [])[:1]:
            delta = choice.delta or _Delta()
            thinking, text = delta.reasoning_content or delta.reasoning, delta.content or delta.refusal
            for kind, piece in (("thinking", thinking), ("text", text)):
                if piece:
                    self._pieces[kind].append(piece)
                    self._output(kind, piece)
            for call in delta.tool_calls or ():
                self._extend(call)
            self._refused |= bool(delta.refusal)
            self.finish_reason = choice.finish_reason or self.finish_reason

    def _extend(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        piece = function.arguments or ""
        piece = piece if isinstance(piece, str) else msgspec.json.encode(piece).decode()
        if (call := self._continued(delta, function.name, piece)) is None:
            self._calls.append(call := _Call(delta.index, ""))
        call.id = call.id or delta.id or ""
        if function.name and function.name != call.name:  # it may come in pieces, or again with every delta
            call.name += function.name
        call.arguments += piece
        call.extra_content = delta.extra_content or call.extra_content

    def _continued(self, delta: _CallDelta, name: str | None, piece: str) -> _Call | None:
        """An index may be missing or always 0, and an id missing, repeated, or new in every delta."""
        slot = [call for call in self._calls if delta.index is None or call.index in (delta.index, None)]
        if not slot:
            return None
        same = [call for call in slot if delta.id and call.id == delta.id]
        call = (same or slot)[-1]
        if name and call.name:
            if delta.id and call.id and not same:
                return None
            if _arguments(call.arguments) is not None and (piece.strip() or not (same and name == call.name)):
                return None
            if name != call.name and (delta.index is None or call.name in self._names):
                return None
        return call

    def usage(self, estimated_input: int) -> dict[str, float]:
        """Estimated where the server began a reply and gave no count, so that budgets still hold."""
        said = sum(map(len, [*self._pieces["text"], *self._pieces["thinking"], *(c.arguments for c in self._calls)]))
        usage = self._usage or _Usage(estimated_input if said or self.finish_reason else 0, -(-said // 4))
        cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
        return {
            "input_tokens": max((usage.prompt_tokens or 0) - cached, 0),
            "output_tokens": usage.completion_tokens or 0,
            "cache_read_tokens": cached,
        }

    def finish(self) -> Reply:
        stop = self._stop()
        thinking, text = "".join(self._pieces["thinking"]), "".join(self._pieces["text"])
        blocks: list[Block] = [Thinking(thinking, provider=self._provider)] if thinking else []
        blocks += [Text(text)] if text else []
        ids = {""}
        for call in self._calls:
            if not call.name and stop == "tool_calls":
                raise malformed("a call has no name")
            ids.add(id := f"call_{secrets.token_hex(8)}" if call.id in ids else call.id)
            arguments = {} if call.arguments.strip() in ("", "null") else _arguments(call.arguments)
            error = f"not run: its arguments are not one JSON object: {call.arguments[:200]}"
            name = self._names.get(call.name, call.name)
            blocks.append(ToolCall(id, name, arguments or {}, error if arguments is None else None))
            if call.extra_content:
                blocks.append(Opaque(self._provider, {"call": id, "extra_content": call.extra_content}))
        return Reply(Message("assistant", blocks), stop)

    def _stop(self) -> Stop:
        if self.finish_reason is None:
            raise malformed("it ended before the reply did")
        if self._refused or self.finish_reason == "content_filter":
            return "refusal"
        if self.finish_reason in ("length", "model_length"):
            return "max_tokens"
        if self.finish_reason.lower() not in ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn"):
            raise CallError(f'the model stopped with the reason "{self.finish_reason[:100]}"')
        return "tool_calls" if self._calls else "end"  # several servers say "stop" after a call


def _arguments(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
