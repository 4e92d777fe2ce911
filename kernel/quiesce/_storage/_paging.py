"""Naming a part of a collection."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from .._values import _json
from .._values._errors import InvalidInput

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
        low = self.prefix
        if self.after:
            low = max(low, self.after + "\0")
        high = self.prefix + _HIGHEST
        if self.before is not None:
            high = min(high, self.before)
        return low, high

    def holds(self, name: str) -> bool:
        return name.startswith(self.prefix) and name > self.after and (self.before is None or name < self.before)

    def cut(self, names: Sequence[str]) -> list[str]:
        """Its part of some sorted names, in its order."""
        low, high = self.bounds
        start = bisect_left(names, low)
        end = bisect_left(names, high)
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
        if self == Span(self.prefix):
            return self.prefix
        return f"\n{_json.dumps(self).decode()}/"


@lru_cache(maxsize=1024)
def span_named(name: str) -> Span:
    if name.startswith("\n"):
        return msgspec.json.decode(name[1:-1], type=Span)
    return Span(name)


def check_limit(limit: int | None) -> int | None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise InvalidInput(f"limit must be 0 or more, not {limit!r:.80}")
    if limit is not None and limit > sys.maxsize:
        raise InvalidInput(f"limit must be at most {sys.maxsize}. For no limit, leave it out.")
    return limit


def check_span(prefix: str, after: str, before: str | None, limit: int | None, reverse: bool) -> Span:
    for bound in (after, before):
        if bound not in ("", None):
            _json.check_name(bound, "a bound")
    return Span(prefix, after or "", before, check_limit(limit), bool(reverse))
