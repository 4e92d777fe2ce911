"""Names in order. The server can list subjects but not a range of them, so a process keeps the lists that it pages.

A list is fetched once, without values, and then follows what the stream has stored since. It may hold names that have
gone: the reader finds that out, and they are dropped.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from .. import Span
from ._names import Tree
from ._stream import Stream, weigh

T = TypeVar("T")

_KEPT_NAMES = 1_000_000
_KEPT_LISTS = 256
_FEW = 64
_NAMES_A_MESSAGE = 16  # reading a message costs about as much as listing this many subjects
_CATCH_UP_BYTES = 8 << 20
_AT_ONCE = 256


class _List:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.position: int | None = None  # it has every name that was stored up to here
        self.lock = anyio.Lock(fast_acquire=True)

    def add(self, name: str) -> None:
        at = bisect_left(self.names, name)
        if self.names[at : at + 1] != [name]:
            self.names.insert(at, name)

    def discard(self, name: str) -> None:
        at = bisect_left(self.names, name)
        if self.names[at : at + 1] == [name]:
            del self.names[at]


class Directory:
    def __init__(self, stream: Stream, tree: Tree) -> None:
        self._stream = stream
        self._tree = tree
        self._lists: OrderedDict[str, _List] = OrderedDict()  # by filter

    async def page(self, span: Span, fetch: Callable[[list[str]], Awaitable[list[T | None]]]) -> list[tuple[str, T]]:
        """The names of a span, each with what `fetch` finds under it. One for which it finds nothing has gone."""
        known = await self._up_to_date(self._tree.under(span.prefix))
        found: list[tuple[str, T]] = []
        rest = span
        gone = 0
        while span.limit is None or len(found) < span.limit:
            wanted = _AT_ONCE if span.limit is None else min(span.limit - len(found) + gone, _AT_ONCE)
            names = Span(rest.prefix, rest.after, rest.before, wanted, rest.reverse).cut(known.names)
            if not names:
                break
            position = known.position
            rest = rest.past(names[-1], None)
            for name, value in zip(names, await fetch(names), strict=True):
                if value is not None:
                    found.append((name, value))
                    continue
                gone += 1
                if known.position == position:  # or it may have been stored again, and followed, meanwhile
                    known.discard(name)
        return found[: span.limit]

    async def _up_to_date(self, filter: str) -> _List:
        known = self._lists.setdefault(filter, _List())
        self._lists.move_to_end(filter)
        async with known.lock:
            if known.position is None or not await self._follow(filter, known, known.position):
                subjects, known.position = await self._stream.subjects(filter)
                known.names = sorted(map(self._tree.name, subjects))
                self._forget_some()
        return known

    async def _follow(self, filter: str, known: _List, after: int) -> bool:
        """False if so much is new that listing is cheaper."""
        most = _FEW + len(known.names) // _NAMES_A_MESSAGE
        messages = await self._stream.read(filter, after, most, _CATCH_UP_BYTES)
        if len(messages) == most or weigh(messages) >= _CATCH_UP_BYTES:
            return False
        for message in messages:
            known.add(self._tree.name(message.subject))
            known.position = message.sequence
        return True

    def _forget_some(self) -> None:
        while len(self._lists) > _KEPT_LISTS or (
            len(self._lists) > 1 and sum(len(each.names) for each in self._lists.values()) > _KEPT_NAMES
        ):
            self._lists.popitem(last=False)
