"""Reading recordings back: a turn's own, and only as many earlier ones as hold the parts that are asked for."""

from contextlib import suppress
from typing import Any

import msgspec

from quiesce import Kernel, Trace
from quiesce.contracts.keys import recordings

from ._recordings import Recording, Shape, read_recordings, shape_of, turn_key

_FIRST_PAGE = 8
_LARGEST_PAGE = 512


class RecordedTurn:
    def __init__(self, kernel: Kernel, session: str, scope: str | None, number: int) -> None:
        self.traces: list[Trace] = []  # its attempts, oldest first, without their requests
        self.requests: dict[str, tuple[str, str]] = {}  # by call: its last message, and the rest of the request
        self._kernel = kernel
        self._collection = recordings(session, scope)
        self._number = number
        self._shapes: dict[str, Shape] = {}
        self._parts: dict[str, Any] = {}
        self._unread: str | None = turn_key(self._collection, number)  # the recordings before this key, if any
        self._page = _FIRST_PAGE

    async def load(self, turn: str | None = None) -> "RecordedTurn":
        """Given the `turn`'s id, it leaves out what an earlier session of the same name has left."""
        after, before = (turn_key(self._collection, self._number + more) for more in (0, 1))
        found = (await read_recordings(self._kernel, self._collection, after=after, before=before)).values()
        decoded = [(msgspec.json.decode(each.trace, type=Trace), each) for each in found]
        for trace, each in sorted(decoded, key=lambda pair: pair[0].start):
            self._parts |= each.parts
            if turn in (None, trace.turn):
                self.traces.append(trace)
                self._take_requests(trace, each)
        return self

    def _take_requests(self, trace: Trace, recording: Recording) -> None:
        for call in trace.calls:
            is_answered = call.start is None and call.id in self.requests  # by the journal, so no model saw this one
            if call.id in recording.requests and not is_answered:
                self.requests[call.id] = recording.requests[call.id]
                shape = recording.shapes.get(call.id)
                if shape:
                    self._shapes[call.id] = shape

    async def shape(self, call: str) -> Shape:
        if call not in self._shapes:
            self._shapes[call] = Shape(0, {}, False)
            with suppress(LookupError, TypeError):
                messages = [message for _, message in await self.messages(call)]
                self._shapes[call] = shape_of(await self.rest(call), messages)
        return self._shapes[call]

    async def messages(self, call: str, limit: int | None = None) -> list[tuple[str, Any]]:
        """The last messages of a request, newest first, each after the name of its part."""
        name = self.requests[call][0]
        found = list[tuple[str, Any]]()
        while name and len(found) != limit and (part := await self._part(name)):
            found.append((name, part[1]))
            name = part[0]
        return found

    async def rest(self, call: str) -> dict[str, Any]:
        """A request without its messages."""
        name = self.requests[call][1]
        shape = self._shapes.get(call)
        if name not in self._parts and shape and shape.home:
            home = await self._kernel.get(shape.home, type=Recording)
            heirs = [home] if home else (await read_recordings(self._kernel, self._collection, limit=1)).values()
            self._parts |= {name: value for each in heirs for name, value in each.parts.items()}
        return await self._part(name) or {}

    async def _part(self, name: str) -> Any:
        while name not in self._parts and self._unread:
            span = {"before": self._unread, "limit": self._page, "reverse": True}
            found = await read_recordings(self._kernel, self._collection, **span)
            self._parts |= {name: value for each in found.values() for name, value in each.parts.items()}
            self._unread, self._page = min(found, default=None), min(2 * self._page, _LARGEST_PAGE)
        return self._parts.get(name)


async def read_traces(kernel: Kernel, session: str, scope: str | None, turn: str, number: int) -> list[Trace]:
    """The attempts of one turn, oldest first, with their requests whole."""
    recorded = await RecordedTurn(kernel, session, scope, number).load(turn)
    for call in (call for trace in recorded.traces for call in trace.calls if call.id in recorded.requests):
        messages = [message for _, message in reversed(await recorded.messages(call.id))]
        call.args = msgspec.Raw(msgspec.json.encode({"request": await recorded.rest(call.id) | {"messages": messages}}))
    return recorded.traces
