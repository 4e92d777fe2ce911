"""What a frame was shown of a key or a collection."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from .._storage._paging import span_named
from .._values import _json
from .._values._records import Read

Values = dict[str, bytes]  # the keys that exist, in the order in which they were asked for


class Sight(NamedTuple):
    name: str  # of a key, or of a span of a collection if it ends with a slash
    stored: Values  # in the ledger
    last: str | None  # the key at which a span's limit ended it
    shown: Values  # with what the frames above had staged

    @property
    def is_span(self) -> bool:
        return self.name.endswith("/")

    def covers(self, key: str) -> bool:
        if not self.is_span:
            return key == self.name
        span = span_named(self.name)
        if self.last is not None and span.past(self.last, None).holds(key):
            return False
        return span.holds(key)

    def digests(self) -> dict[str, str]:
        """What a finished call's entry keeps of it."""
        if not self.is_span:
            return {self.name: _json.digest(self.shown.get(self.name))}
        whole = _json.digest(_json.digest(_json.dumps(self.shown)).encode())
        return {self.name: whole} | {key: _json.digest(value) for key, value in self.shown.items()}

    def as_record(self) -> Read:
        record = Read(_as_raw(self.stored), self.last)
        if self.shown != self.stored:
            record.shown = _as_raw(self.shown)
        return record


def sight_of(name: str, record: Read) -> Sight:
    stored = _as_bytes(record.stored)
    if record.shown is None:
        return Sight(name, stored, record.last, stored)
    return Sight(name, stored, record.last, _as_bytes(record.shown))


def differing_keys(before: Values, now: Values) -> list[str]:
    return [key for key in {**before, **now} if before.get(key) != now.get(key)]


def _as_raw(values: Values) -> dict[str, msgspec.Raw]:
    return {key: msgspec.Raw(value) for key, value in values.items()}


def _as_bytes(values: Mapping[str, msgspec.Raw]) -> Values:
    return {key: bytes(value) for key, value in values.items()}
