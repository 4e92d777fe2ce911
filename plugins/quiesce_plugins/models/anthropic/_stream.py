"""Building a reply from the events of a stream.

The SDK's own accumulator does not notice a stream that was cut short, and returns half of a call's arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from quiesce import CallError
from quiesce.contracts.messages import Block, Message, Opaque, Text, Thinking, ToolCall
from quiesce.contracts.model import Reply, Stop
from quiesce.lowlevel import well_formed
from quiesce.shared.backends import WireTools, malformed, reason_for_refusing, window_filled

from ._messages import Json
from ._settings import PROVIDER

_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_calls",
    "max_tokens": "max_tokens",
    "pause_turn": "pause",
    "refusal": "refusal",
}
_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
}
_DELTAS = {  # the kind of block that each belongs to, and the field that holds its piece
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}
_KNOWN_BLOCKS = ("text", "thinking", "tool_use")


class _Event(msgspec.Struct):
    type: str
    index: int | None = None
    message: Json | None = None
    content_block: Json | None = None
    delta: Json | None = None
    usage: Json | None = None


@dataclass
class _Part:
    start: Json
    pieces: dict[str, list[str]] = field(default_factory=dict)
    closed: bool = False

    def joined(self, name: str) -> str:
        return well_formed("".join(self.pieces.get(name, ())))

    def input(self) -> str:
        return self.joined("partial_json").strip() or msgspec.json.encode(self.start.get("input") or {}).decode()


class Assembler:
    def __init__(self, show: Callable[[str, str], None], tools: WireTools) -> None:
        self.usage = dict.fromkeys(_USAGE.values(), 0)
        self.stop: str | None = None
        self._show = show
        self._tools = tools
        self._started = False
        self._parts: dict[int, _Part] = {}
        self._latest = -1
        self._stop_details: Any = None

    @property
    def ended(self) -> bool:
        return self.stop is not None

    def feed(self, data: object) -> None:
        try:
            event = msgspec.convert(data, _Event)
        except msgspec.ValidationError as error:
            raise malformed(error) from None
        if event.type == "message_start":
            if self._started:
                raise malformed("a second message starts inside the first")
            self._started = True
            self._count((event.message or {}).get("usage"))
        elif event.type == "content_block_start":
            self._open(event.index, event.content_block or {})
        elif event.type == "content_block_delta":
            self._extend(self._part(event.index), event.delta or {})
        elif event.type == "content_block_stop":
            self._part(event.index).closed = True
        elif event.type == "message_delta":
            self._count(event.usage)
            stop = (event.delta or {}).get("stop_reason")
            if stop:
                self.stop = str(stop)
                self._stop_details = (event.delta or {}).get("stop_details")

    def feed_whole(self, message: Any) -> None:
        """A reply that was not streamed."""
        if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
            raise malformed("a reply has no content")
        self.feed({"type": "message_start", "message": message})
        for block in message["content"]:
            self.feed({"type": "content_block_start", "content_block": block})
            self.feed({"type": "content_block_stop"})
        self.feed({"type": "message_delta", "delta": message})

    def _count(self, usage: Any) -> None:
        for theirs, ours in _USAGE.items() if isinstance(usage, dict) else ():
            amount = usage.get(theirs)
            if isinstance(amount, int):  # running totals, which a gateway may later give as 0
                self.usage[ours] = max(self.usage[ours], amount)

    def _open(self, index: int | None, block: Json) -> None:
        self._latest = self._latest + 1 if index is None else index
        if self._latest in self._parts or not isinstance(block.get("type"), str):
            raise malformed(f"block {self._latest} starts twice, or has no type")
        part = self._parts[self._latest] = _Part(block)
        for kind, name in _DELTAS.values():
            if kind == block["type"] and block.get(name):
                self._add(part, name, block[name])

    def _part(self, index: int | None) -> _Part:
        part = self._parts.get(self._latest if index is None else index)
        if part is None or part.closed:
            raise malformed("an event belongs to no open block")
        return part

    def _extend(self, part: _Part, delta: Json) -> None:
        if part.start["type"] not in _KNOWN_BLOCKS:
            for name, piece in delta.items():
                if name != "type" and isinstance(piece, str):
                    part.pieces.setdefault(name, []).append(piece)
        elif known := _DELTAS.get(str(delta.get("type"))):
            if known[0] != part.start["type"]:
                raise malformed(f"a {part.start['type']} block has a {delta['type']}")
            self._add(part, known[1], delta.get(known[1]))

    def _add(self, part: _Part, name: str, piece: object) -> None:
        if not isinstance(piece, str):
            raise malformed(f'"{name}" is not text')
        if name == "signature":  # each is the whole of it
            part.pieces[name] = []
        part.pieces.setdefault(name, []).append(piece)
        if piece and name in ("text", "thinking"):
            self._show(name, well_formed(piece))

    def finish(self) -> Reply:
        if self.stop is None:
            raise CallError("the model's stream ended before its reply did")
        if self.stop == "model_context_window_exceeded":
            raise window_filled()
        if self.stop == "server_timeout":
            raise CallError("the provider ran out of time for this reply", code="timeout")
        if self.stop == "schema_enforcement_failed":
            raise CallError("the model's reply did not fit the output schema, and was discarded")
        if self.stop not in _STOPS:
            raise CallError(f"the model stopped for a reason that quiesce does not know: {self.stop!r}", retry=False)
        stop = _STOPS[self.stop]
        if stop == "tool_calls" and not all(part.closed for part in self._parts.values()):
            raise malformed("a block never ends")
        content: list[Block] = []
        for index, part in sorted(self._parts.items()):
            kind = part.start["type"]
            if kind == "tool_use":
                content.append(self._call(part, index, content, whole=stop == "tool_calls"))
            elif kind == "thinking":
                content.append(Thinking(part.joined("thinking"), part.joined("signature"), PROVIDER))
            elif kind == "text":
                content += [Text(words)] if (words := part.joined("text")) else []
            elif block := self._opaque(part):
                content.append(block)
        if stop == "refusal" and (reason := self._reason_for_refusing()):
            note = reason_for_refusing(reason, after_text=any(isinstance(block, Text) for block in content))
            self._show("text", note.text)
            content.append(note)
        message = Message("assistant", content)
        return Reply(message, "end" if stop == "tool_calls" and not message.calls else stop)

    def _reason_for_refusing(self) -> str:
        details = self._stop_details if isinstance(self._stop_details, dict) else {}
        category = f"({details['category']})" if details.get("category") else ""
        return well_formed(f"{details.get('explanation') or ''} {category}".strip())

    def _call(self, part: _Part, index: int, earlier: list[Block], whole: bool) -> ToolCall:
        id = str(part.start.get("id") or f"call_{index}")
        name = part.start.get("name")
        if not name or not isinstance(name, str):
            raise malformed("a call has no name")
        if any(isinstance(block, ToolCall) and block.id == id for block in earlier):
            id = f"{id}_{index}"
        call = self._tools.call(id, name, part.input())
        return call if whole else ToolCall(id, call.name, error=f"not run: the reply stopped with {self.stop}")

    def _opaque(self, part: _Part) -> Opaque | None:
        """A block of a kind that has no counterpart here. Half of one could not be sent back, so it is left out."""
        block = dict(part.start)
        for name in part.pieces:
            if name != "partial_json":
                block[name] = f"{block.get(name) or ''}{part.joined(name)}"
            elif (call := self._tools.call("", "", part.input())).error:
                return None
            else:
                block["input"] = call.arguments
        return Opaque(PROVIDER, block) if part.closed else None
