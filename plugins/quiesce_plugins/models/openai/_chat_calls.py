"""Puts calls together from their pieces. This is where compatible servers differ most."""

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec

from quiesce.contracts.messages import Block, Opaque
from quiesce.shared.backends import WireTools, malformed

from ._wire import as_json


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None  # Gemini's signature of its thinking, which it wants back


@dataclass
class _Call:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""
    extra_content: Any = None


class Calls:
    def __init__(self, tools: WireTools) -> None:
        self._tools = tools
        self._calls: list[_Call] = []

    def __len__(self) -> int:
        return len(self._calls)

    def extend(self, delta: CallDelta) -> int:
        """Returns how many characters of arguments it added."""
        function = delta.function or _Function()
        piece = function.arguments or ""
        piece = piece if isinstance(piece, str) else as_json(piece)
        call = self._continued(delta, function.name, piece)
        if call is None:
            self._calls.append(call := _Call(delta.index, ""))
        call.id = call.id or delta.id or ""
        if function.name and function.name != call.name:  # it may come in pieces, or again with every delta
            call.name += function.name
        call.arguments += piece
        call.extra_content = delta.extra_content or call.extra_content
        return len(piece)

    def _continued(self, delta: CallDelta, name: str | None, piece: str) -> _Call | None:
        """An index may be missing or always 0, and an id missing, repeated, or new in every delta."""
        slot = [call for call in self._calls if delta.index is None or call.index in (delta.index, None)]
        if not slot:
            return None
        same = [call for call in slot if delta.id and call.id == delta.id]
        call = (same or slot)[-1]
        if name and call.name:
            if delta.id and call.id and not same:
                return None
            if self._is_whole(call) and (piece.strip() or not (same and name == call.name)):
                return None
            if name != call.name and (delta.index is None or any(t.name == call.name for t in self._tools.specs)):
                return None
        return call

    def _is_whole(self, call: _Call) -> bool:
        return bool(call.arguments.strip()) and not self._tools.call("", call.name, call.arguments).error

    def are_whole(self) -> bool:
        """Empty arguments may be ones that never came, unless the tool takes none."""
        bare = {tool.name for tool in self._tools.specs if not tool.input_schema["properties"]}
        return all(self._is_whole(call) or (call.name in bare and not call.arguments) for call in self._calls)

    def blocks(self, provider: str, will_run: bool) -> list[Block]:
        blocks: list[Block] = []
        ids = {""}
        for call in self._calls:
            if will_run and not call.name:
                raise malformed("a call has no name")
            ids.add(id := f"call_{secrets.token_hex(8)}" if call.id in ids else call.id)
            blocks.append(self._tools.call(id, call.name, call.arguments))
            if call.extra_content:
                blocks.append(Opaque(provider, {"call": id, "extra_content": call.extra_content}))
        return blocks
