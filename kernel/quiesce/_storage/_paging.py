"""Reading part of a collection or a log. Each function uses the ledger's own method if it has one."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import msgspec

from .._values import _json
from .._values._errors import InvalidInput
from ._ledger import Ledger, Record, Stored

_HIGHEST = "\U0010ffff" * 2


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The names under a prefix that lie strictly between two others: the first `limit`, or in `reverse` the last."""

    prefix: str
    after: str = ""
    before: str | None = None
    limit: int | None = None
    reverse: bool = False

    @property
    def bounds(self) -> tuple[str, str]:
        """The lowest name that it can hold, and the lowest above those."""
        end = self.prefix + _HIGHEST
        return max(self.prefix, self.after and self.after + "\0"), end if self.before is None else min(self.before, end)

    def holds(self, name: str) -> bool:
        return name.startswith(self.prefix) and name > self.after and (self.before is None or name < self.before)

    def cut(self, names: Sequence[str]) -> list[str]:
        """Its part of some sorted names, in its order."""
        low, high = self.bounds
        start, end = bisect_left(names, low), bisect_left(names, high)
        if self.limit is not None and self.reverse:
            start = max(start, end - self.limit)
        elif self.limit is not None:
            end = min(end, start + self.limit)
        return list(reversed(names[start:end]) if self.reverse else names[start:end])

    def past(self, name: str, limit: int | None) -> "Span":
        """What is left of it once `name` has been read."""
        if self.reverse:
            return Span(self.prefix, self.after, name, limit, True)
        return Span(self.prefix, name, self.before, limit)

    @property
    def name(self) -> str:
        """What a turn's reads call it. A whole collection goes by its prefix, and no key holds a line break."""
        return self.prefix if self == Span(self.prefix) else f"\n{_json.dumps(self).decode()}/"


@lru_cache(maxsize=1024)
def span_named(name: str) -> Span:
    return msgspec.json.decode(name[1:-1], type=Span) if name.startswith("\n") else Span(name)


class Paged(Protocol):
    """What a ledger may add, so that a page costs what it returns. Without it, the whole is read and cut."""

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]: ...

    async def logs_page(self, span: Span) -> list[str]: ...

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        """The last records below a position, newest first."""


def check_limit(limit: int | None) -> int | None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise InvalidInput(f"limit must be 0 or more, not {limit!r:.80}")
    return limit


def check_span(prefix: str, after: str, before: str | None, limit: int | None, reverse: bool) -> Span:
    for bound in (after, before):
        if bound not in ("", None):
            _json.check_name(bound, "a bound")
    return Span(prefix, after or "", before, check_limit(limit), bool(reverse))


async def scan_page(ledger: Ledger, span: Span) -> list[tuple[str, Stored]]:
    if span != Span(span.prefix) and (own := getattr(ledger, "scan_page", None)):
        return list(await own(span))
    found = dict(await ledger.scan(span.prefix))
    return [(key, found[key]) for key in span.cut(list(found))]


async def logs_page(ledger: Ledger, span: Span) -> list[str]:
    if own := getattr(ledger, "logs_page", None):
        return list(await own(span))
    return span.cut(await ledger.logs(span.prefix))


async def read_back(ledger: Ledger, log: str, before: int | None, limit: int) -> list[Record]:
    if own := getattr(ledger, "read_back", None):
        return list(await own(log, before, limit))
    return last_below(await ledger.read(log), before, limit)


def last_below(records: Sequence[Record], before: int | None, limit: int) -> list[Record]:
    end = len(records) if before is None else bisect_right(records, before - 1, key=lambda record: record.position)
    return list(reversed(records[max(end - limit, 0) : end]))
