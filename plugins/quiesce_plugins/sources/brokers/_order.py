"""Putting messages in the order of a field, for a broker that keeps none.

A message is held until the source has listened for `order_wait` seconds more. Then it is let go, after those of its key
that belong before it. What is held is stored with the source's progress, so it can be acknowledged like any other.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation

import msgspec

from quiesce import InvalidInput
from quiesce.lowlevel import Arrival, dump_json

from ._settings import SourceSection

_MOST_HELD = 1000
_MOST_BYTES = 1 << 20  # since each batch writes them all again
_LONGEST_VALUE = 250


class Held(msgspec.Struct, frozen=True, array_like=True):
    arrival: str  # as JSON, whose nesting then counts against no limit
    key: str
    value: str
    since: float  # on the clock that runs only while the source listens


def hold(arrival: Arrival, section: SourceSection, listened: float) -> Held:
    """Raises `InvalidInput` if the message has no place in the order."""
    value = arrival.event.render(section.order or "")
    key = arrival.event.render(section.order_key or "")
    if value in ("", "null"):
        raise InvalidInput(f"its order, {section.order}, is empty")
    if max(len(value), len(key)) > _LONGEST_VALUE:
        raise InvalidInput(f"its order or order_key has over {_LONGEST_VALUE} characters")
    return Held(dump_json(arrival).decode(), key, value, listened)


def release(held: Sequence[Held], came_by: float) -> tuple[list[Arrival], list[Held]]:
    """Those to let go, in order, and those to keep. `held` is in the order in which they came."""
    last_due: dict[str, tuple[Decimal, str]] = {}  # by key
    count = len(held)
    size = sum(len(each.arrival) for each in held)
    for each in held:
        if each.since > came_by and count <= _MOST_HELD and size <= _MOST_BYTES:
            break
        rank = _rank(each.value)
        last_due[each.key] = max(rank, last_due.get(each.key, rank))
        count -= 1
        size -= len(each.arrival)
    due = []
    kept = []
    for each in held:
        if each.key in last_due and _rank(each.value) <= last_due[each.key]:
            due.append(each)
        else:
            kept.append(each)
    due.sort(key=lambda each: _rank(each.value))
    return [msgspec.json.decode(each.arrival, type=Arrival) for each in due], kept


def _rank(value: str) -> tuple[Decimal, str]:
    """Numbers and ISO times by their value, and after them any other text by its characters."""
    with suppress(InvalidOperation):
        number = Decimal(value)
        if number.is_finite():
            return number, ""
    with suppress(ValueError):
        time = datetime.fromisoformat(value)
        return Decimal(time.replace(tzinfo=time.tzinfo or UTC).timestamp()), ""
    return Decimal("Infinity"), value
