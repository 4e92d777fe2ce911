"""Choosing which rows a query reads. They include all that it returns, and as few others as an index allows."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import groupby
from typing import Any, Generic, TypeVar

from quiesce import Turn
from quiesce.contracts.keys import segment
from quiesce.contracts.stores import Filter

from ._codes import NONE, OTHER, code_of, is_cut, is_exact, keeps_order, key_bound, key_code, readings
from ._index import Index, each_of
from ._query import ORDERINGS, Query, plain, reader
from ._stored import Row, read_row

T = TypeVar("T")
Entries = list[tuple[str, str]]  # the code of each, and its row's key
Pages = AsyncGenerator[Entries, None]
_PAST = "0"  # the character after the slash, so NAME + this is past all under NAME/
_LARGEST_PAGE = 512
_DEL = "\x7f"


class OutOfOrder(Exception):
    """The index does not sort this field's values as Python does, so only a scan can answer."""


def field_for(query: Query[Any]) -> str | None:
    """The indexed field that narrows a query most: one that it equates, or orders by, or else bounds."""
    indexed = query.collection.indexes
    filters = query.filters
    equated = [each.field for each in filters if _options(each) is not None]
    ordered = [query.order_by] if query.order_by and query.limit is not None else []
    bounded = [each.field for each in filters if _is_bound(each)]
    return next((field for field in (*equated, *ordered, *bounded) if field in indexed), None)


def _options(condition: Filter) -> list[str] | None:
    if condition.op not in ("==", "in"):
        return None
    values = condition.value if condition.op == "in" else [condition.value]
    codes = sorted({code for value in values for code in readings(plain(value))})
    return None if OTHER in codes else codes


def _is_bound(condition: Filter) -> bool:
    value = plain(condition.value)
    return condition.op in ORDERINGS and keeps_order(value) and not {NONE, OTHER} & {*readings(value)}


class IndexSearch(Generic[T]):
    def __init__(
        self, turn: Turn, index: Index[T], field: str, query: Query[T], get: Callable[[str], Awaitable[T | None]]
    ) -> None:
        self._state = turn.state
        self._index = index
        self._field = field
        self._prefix = index.of(field)
        self._query = query
        self._get = get
        self._found: dict[str, T] = {}
        self._value_of = reader(index.collection, field)
        self._needs_order = False
        self.stale: dict[str, str] = {}  # entries that were left by writes that crossed, each with its row's key

    async def rows(self) -> dict[str, T]:
        query = self._query
        own = [each for each in query.filters if each.field == self._field]
        options = next((codes for each in own if (codes := _options(each)) is not None), None)
        if options is not None:
            for code in options:
                by_key = is_exact(code) and query.order_by in (None, self._field)
                await self._read(self._ties(code, by_key), in_order=by_key)
            return self._found
        self._needs_order = True
        in_order = query.order_by == self._field
        for after, before in self._ranges([each for each in own if _is_bound(each)]):
            await self._read(self._between(after, before, in_order), in_order=in_order)
        if in_order and not any(map(_is_bound, own)) and not query.is_satisfied_by(self._found):
            await self._read(self._ties(NONE, True), in_order=True)
        return self._found

    def _ranges(self, bounds: list[Filter]) -> list[tuple[str, str]]:
        """Each is of one kind of value, unless there is no bound."""
        if not bounds:
            return [("", NONE)]
        ranges = []
        for kind in sorted(set.intersection(*({code[0] for code in readings(plain(b.value))} for b in bounds))):
            after = kind
            before = chr(ord(kind) + 1)
            for bound in bounds:
                codes = [code for code in readings(plain(bound.value)) if code[0] == kind]
                is_strict = bound.op in ("<", ">") and len(codes) == 1 and is_exact(codes[0])
                if bound.op in (">", ">="):
                    after = max(after, codes[0] + ("/\U0010ffff" if is_strict else ""))
                else:
                    before = min(before, codes[-1] + ("" if is_strict else _PAST))
            ranges.append((after, before))
        return ranges

    async def _read(self, pages: Pages, *, in_order: bool) -> None:
        """Pages that are `in_order` are read only until they have given the query its limit."""
        found: dict[str, T] = {}
        async with aclosing(pages):
            async for page in pages:
                for (code, key), row in zip(page, await each_of(lambda entry: self._get(entry[1]), page), strict=True):
                    if row is not None and self._code_of(row) == code:
                        found[key] = row
                    else:
                        self.stale[f"{self._prefix}{code}/{key_code(key)}"] = key
                ends_in_order = bool(page) and is_exact(page[-1][0]) and not is_cut(page[-1][1])
                if in_order and ends_in_order and self._query.is_satisfied_by(found):
                    break
        self._found |= found

    async def _ties(self, code: str, by_key: bool) -> Pages:
        """The entries of one code. Only a query with no `order_by` takes them in descending order."""
        query = self._query
        under = f"{self._prefix}{code}/"
        reverse = query.descending and query.order_by is None
        past = ""
        if by_key and query.after and (query.order_by is None or self._cursor_code() == code):
            past = under + key_bound(query.after[0], reverse=reverse)
        after, before = ("", past or None) if reverse else (past, None)
        async for page in self._pages(under, after, before, reverse, by_key):
            yield page

    async def _between(self, after: str, before: str, in_order: bool) -> Pages:
        descending = in_order and self._query.descending
        if in_order and (cursor := self._cursor_code()):
            if cursor == NONE:  # those come last in either direction
                return
            if after <= cursor < before:
                async for page in self._ties(cursor, is_exact(cursor)):
                    yield page
            after, before = (after, min(before, cursor)) if descending else (max(after, cursor + "/\U0010ffff"), before)
        if not descending:
            async for page in self._pages(self._prefix, self._prefix + after, self._prefix + before, False, in_order):
                yield page
            return
        while True:  # values fall, but the keys of equal ones rise, so the last value of a page is read from its start
            size = self._query.limit or _LARGEST_PAGE
            page = await self._page(self._prefix, self._prefix + after, self._prefix + before, size, True)
            groups = [list(group)[::-1] for _, group in groupby(page, lambda entry: entry[0])]
            yield [entry for group in (groups if len(page) < size else groups[:-1]) for entry in group]
            if len(page) < size:
                return
            before = page[-1][0]
            async for ties in self._ties(before, is_exact(before)):
                yield ties

    def _cursor_code(self) -> str | None:
        after = self._query.after
        return self._code_of(after[1]) if after else None

    def _code_of(self, row: T) -> str:
        value = self._value_of(row)
        if self._needs_order and not keeps_order(value):
            raise OutOfOrder
        return code_of(value)

    async def _pages(self, under: str, after: str, before: str | None, reverse: bool, may_stop: bool) -> Pages:
        size = self._query.limit if may_stop else None
        while True:
            yield (page := await self._page(under, after, before, size, reverse))
            if size is None or len(page) < size:
                return
            last = f"{self._prefix}{page[-1][0]}/{key_code(page[-1][1])}"
            after, before = (after, last) if reverse else (last, before)
            size = min(2 * size, max(size, _LARGEST_PAGE))

    async def _page(self, under: str, after: str, before: str | None, size: int | None, reverse: bool) -> Entries:
        found = await self._state.scan(under, type=str, after=after, before=before, limit=size, reverse=reverse)
        return [(name.removeprefix(self._prefix).partition("/")[0], key) for name, key in found.items()]


def note_key(turn: Turn, prefix: str, key: str) -> None:
    """DEL is stored as "%7F", below nearly every character. This mark saves a look for it beside each one."""
    if _DEL in key:
        turn.state.put(_unordered_key(prefix), True)


def _unordered_key(prefix: str) -> str:
    return prefix.removesuffix("/") + "+unordered"


async def first_by_key(turn: Turn, prefix: str, query: Query[T]) -> dict[str, T] | None:
    """Enough rows, in the order of their keys. None if some key is stored out of that order, where it could matter."""
    assert query.limit
    if query.after and (_DEL in query.after[0] or segment(query.after[0]).startswith("%-")):
        return None
    if await turn.state.get(_unordered_key(prefix)):
        return None
    found: dict[str, T] = {}
    size = query.limit
    past = prefix + segment(query.after[0]) if query.after else ""
    while True:
        after, before = ("", past or None) if query.descending else (past, None)
        page = await turn.state.scan(prefix, type=Row, after=after, before=before, limit=size, reverse=query.descending)
        found |= {row.key: read_row(query.collection, row) for row in page.values()}
        if len(page) < size or query.is_satisfied_by(found):
            break
        size = min(2 * size, max(size, _LARGEST_PAGE))
        past = next(reversed(page))
    edges = [*query.select(found)][-1:] + ([query.after[0]] if query.after else [])
    # A long key is stored as "%-" and a digest.
    for after, before in sorted({("%-", "%."), *(span for key in edges for span in _misplaced_near(key))}):
        if await turn.state.scan(prefix, type=Row, after=prefix + after, before=prefix + before, limit=1):
            return None
    return found


def _misplaced_near(key: str) -> list[tuple[str, str]]:
    """A slash is stored as "%2F", which sorts below "&" to ".". A tab and its like are stored above " " to "$"."""
    spans = []
    for at, char in enumerate(key):
        start = segment(key[:at]) if at else ""
        if char == "/":
            spans.append((start + "%\U0010ffff", start + "/"))
        elif "&" <= char <= ".":
            spans.append((start + "%2E\U0010ffff", start + "%2G"))
        elif char < " ":
            spans.append((start, start + "%"))
        elif char < "%":
            spans.append((start + "%", start + "%2"))
    return spans
