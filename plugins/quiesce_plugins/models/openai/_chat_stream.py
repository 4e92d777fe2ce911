"""Puts a reply together from the chunks of Chat Completions."""

import logging

import msgspec

from quiesce import CallError
from quiesce.contracts.messages import Block, Message, Opaque, Text, Thinking
from quiesce.contracts.model import Reply, Stop
from quiesce.shared.backends import SAFETY_STOPS, WireTools, malformed, window_filled

from ._chat_calls import CallDelta, Calls
from ._wire import Json, Show, StreamFailed, amounts

_FINISHED = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence", "tool_use")
# OpenAI's own, and those of Anthropic, Bedrock, Gemini and Z.ai, which gateways pass on.
_WORDS_OF = {"reasoning.text": "text", "reasoning.summary": "summary"}  # the details that come in pieces


class _Content(msgspec.Struct):
    text: str | None = None
    thinking: "str | list[_Content] | None" = None


class _Delta(msgspec.Struct):
    content: str | list[_Content] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[CallDelta] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Json | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | float | None = None
    cache_write_tokens: int | float | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | float | None = None
    completion_tokens: int | float | None = None
    total_tokens: int | float | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | float | None = None  # DeepSeek's name
    cache_creation_input_tokens: int | float | None = None  # Anthropic's name, which gateways pass on

    def amounts(self) -> dict[str, float]:
        details = self.prompt_tokens_details or _Details()
        read = details.cached_tokens or self.prompt_cache_hit_tokens or 0
        written = details.cache_write_tokens or self.cache_creation_input_tokens or 0
        return amounts(self.prompt_tokens or 0, self.completion_tokens or 0, self.total_tokens or 0, read, written)


class _Groq(msgspec.Struct):
    usage: _Usage | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None


class ChatAssembler:
    def __init__(self, show: Show, tools: WireTools, provider: str) -> None:
        self.ended = False
        self.usage: dict[str, float] | None = None
        self.written = 0
        self._show = show
        self._provider = provider
        self._pieces: dict[str, list[str]] = {"text": [], "thinking": []}
        self._thinking_in = ""
        self._details: list[Json] = []
        self._calls = Calls(tools)
        self._refused = False
        self._finish_reason = ""

    def feed(self, event: object) -> None:
        try:
            chunk = msgspec.convert(event, _Chunk)
        except msgspec.ValidationError as error:
            raise malformed(str(error)) from None
        usage = chunk.usage or (chunk.x_groq.usage if chunk.x_groq else None)
        if usage:
            self.usage = usage.amounts()
        for choice in (chunk.choices or [])[:1]:
            if choice.error:
                raise StreamFailed(choice.error)
            self._read(choice.delta or _Delta())
            if choice.finish_reason:
                self._finish_reason = choice.finish_reason
                self.ended = True

    def feed_whole(self, reply: Json) -> None:
        choices = [{**choice, "delta": choice.get("message")} for choice in reply.get("choices") or ()]
        for choice in choices:
            for index, call in enumerate((choice["delta"] or {}).get("tool_calls") or ()):
                call["index"] = index
        self.feed({**reply, "choices": choices})

    def _read(self, delta: _Delta) -> None:
        detailed = "".join(map(self._add_detail, delta.reasoning_details or ()))
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        else:
            self._think("reasoning", delta.reasoning or detailed)
        for part in _listed(delta.content):
            self._think("content", "".join(inner.text or "" for inner in _listed(part.thinking)))
            self._add("text", part.text)
        self._add("text", delta.refusal)
        self._refused |= bool(delta.refusal)
        self.written += sum(map(self._calls.extend, delta.tool_calls or ()))

    def _think(self, field: str, piece: str) -> None:
        if piece:
            self._thinking_in = field
            self._add("thinking", piece)

    def _add(self, kind: str, piece: str | None) -> None:
        if piece:
            self._pieces[kind].append(piece)
            self.written += len(piece)
            self._show(kind, piece)

    def _add_detail(self, detail: Json) -> str:
        """Returns its words. A signature holds only for the whole of a thought, so the pieces are joined."""
        field = _WORDS_OF.get(str(detail.get("type")))
        words = str(detail.get(field) or "") if field else ""
        last = self._details[-1] if self._details else {}
        continues = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if field and continues and not (last.get("signature") and words):
            whole = f"{last.get(field) or ''}{words}"
            last |= {key: value for key, value in detail.items() if value} | {field: whole}
        else:
            self._details.append(dict(detail))
        return words

    def finish(self, closed_properly: bool) -> Reply:
        stop = self._stop(closed_properly)
        thinking = "".join(self._pieces["thinking"])
        text = "".join(self._pieces["text"])
        blocks: list[Block] = [Thinking(thinking, provider=self._provider)] if thinking else []
        if self._details:
            blocks.append(Opaque(self._provider, {"reasoning_details": self._details}))
        elif thinking:
            blocks.append(Opaque(self._provider, {"thinking_in": self._thinking_in}))
        blocks += [Text(text)] if text else []
        blocks += self._calls.blocks(self._provider, will_run=stop == "tool_calls")
        return Reply(Message("assistant", blocks), stop)

    def _stop(self, closed_properly: bool) -> Stop:
        reason = self._finish_reason.lower()
        if not reason and not (closed_properly and (self.written or self._calls) and self._calls.are_whole()):
            raise malformed("it ended before the reply did")
        if self._refused or reason in SAFETY_STOPS:
            return "refusal"
        if reason == "model_context_window_exceeded":
            raise window_filled()
        if reason in ("length", "model_length", "max_tokens"):
            return "max_tokens"
        if reason and reason not in _FINISHED:
            raise CallError(f'the model stopped with the reason "{self._finish_reason[:100]}"')
        if reason in ("tool_calls", "function_call", "tool_use") and not self._calls:
            logging.getLogger("quiesce").warning("the server says that the model called a tool, but sent no call")
        return "tool_calls" if self._calls else "end"  # several servers say "stop" after a call


def _listed(content: str | list[_Content] | None) -> list[_Content]:
    return [_Content(content)] if isinstance(content, str) else content or []
