"""The ledger's keys, as a turn reads and writes them."""

from functools import partial
from itertools import islice
from typing import Any, Literal, TypeVar, overload

import msgspec

from .._storage._paging import check_span
from .._storage._state import check_collection, check_key, fold
from .._values import _json
from .._values._records import READ, Read
from ._attempt import Attempt
from ._frame import Frame, Unacted
from ._naming import name_observation
from ._performing import perform
from ._sight import Sight, Values, sight_of
from ._step import Step

T = TypeVar("T")
D = TypeVar("D")


class State:
    """A turn sees its own writes at once. It sees other writers' only after a wait: until then its reads repeat."""

    def __init__(self, attempt: Attempt, frame: Frame) -> None:
        self._attempt = attempt
        self._frame = frame

    @overload
    async def get(self, key: str, default: Any = None) -> Any: ...
    @overload
    async def get(self, key: str, *, type: type[T]) -> T | None: ...
    @overload
    async def get(self, key: str, default: D, *, type: type[T]) -> T | D: ...
    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        """A key's value, as `type`, or `default` if it has none."""
        frame = self._frame
        self._attempt.flight.check_open(frame)
        if frame.shadows(check_key(key)):
            value = fold(key, None, frame.writes[key][_last_replacement(frame, key) :])
        else:
            value = frame.with_own_writes(await self._read(key)).get(key)
        if value is None:
            return default
        return _json.decode(value, type, f'"{key}"')

    async def scan(
        self,
        collection: str,
        *,
        type: Any = Any,
        after: str = "",
        before: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> dict[str, Any]:
        """The keys under `collection/`, in order. The turn conflicts if one is added, changed or deleted.

        It reads, and conflicts on, only those between the whole keys `after` and `before`, up to `limit`.
        """
        self._attempt.flight.check_open(self._frame)
        span = check_span(check_collection(collection), after, before, limit, reverse)
        found: dict[str, bytes] = {}
        while span.limit is None or span.limit > 0:
            sight = await self._read(span.name)
            page = self._frame.with_own_writes(sight)
            found |= page
            if span.limit is None or sight.last is None:
                break
            span = span.past(sight.last, span.limit - len(page))  # its own deletes may have left the page short
        return {key: _json.decode(value, type, f'"{key}"') for key, value in islice(found.items(), limit)}

    def put(self, key: str, value: Any) -> None:
        """Set a key, at the edge."""
        self._stage(key, "put", value)

    def delete(self, key: str) -> None:
        """Remove a key, at the edge."""
        self._stage(key, "delete", None)

    def add(self, key: str, amount: float = 1) -> None:
        """Add to a number, from 0. It reads nothing, so it never conflicts."""
        fold(key, _json.encode(amount), [("add", msgspec.Raw(b"0"))])
        self._stage(key, "add", amount)

    def append(self, key: str, item: Any) -> None:
        """Append to a list. It reads nothing, so it never conflicts."""
        self._stage(key, "append", item)

    def _stage(self, key: str, kind: Literal["put", "delete", "add", "append"], value: Any) -> None:
        self._attempt.flight.check_open(self._frame)
        write = kind, msgspec.Raw(_json.encode(value, f'the value of "{check_key(key)}"'))
        if kind in ("put", "delete"):
            self._frame.writes[key] = [write]
        else:
            self._frame.writes.setdefault(key, []).append(write)

    async def _read(self, name: str) -> Sight:
        attempt = self._attempt
        if sight := self._frame.known.get(name):
            return sight
        step = name_observation(attempt, self._frame, name)
        if step.outcomes is None:
            return await _read(attempt, step, name, self._frame)
        return await perform(attempt, step, "read", partial(_read, attempt, step, name), entry_name=None)


def _last_replacement(frame: Frame, key: str) -> int:
    return max(at for at, (kind, _) in enumerate(frame.writes[key]) if kind in ("put", "delete"))


async def _read(attempt: Attempt, step: Step, name: str, running_in: Frame) -> Sight:
    """A read is short, and changes nothing, so its caller's cancel waits for it."""
    reader = step.parent
    sight = await _recorded(attempt, step, name) or await _read_live(attempt, step, name, running_in)
    attempt.replay.match(step.id)
    attempt.claims.add_read(step, sight)
    reader.known[name] = sight
    reader.last_read[name] = sight
    reader.unacted.append(Unacted(attempt.replay.effects, step.id, sight))
    if reader.parent:
        reader.seen[name] = sight
        reader.parent.note_read_below(sight)
    return sight


async def _recorded(attempt: Attempt, step: Step, name: str) -> Sight | None:
    entry = attempt.journal.entries.get(step.id)
    if entry is None or entry.read is None or step.parent.note is not None:  # a tool that had paused goes on from there
        return None
    await attempt.take_turn(step)
    if not entry.read.repeats:
        return sight_of(name, entry.read)
    if name not in step.parent.last_read:  # a deploy has removed that read
        attempt.pass_turn(step)
    return step.parent.last_read.get(name)


async def _read_live(attempt: Attempt, step: Step, name: str, running_in: Frame) -> Sight:
    reader = step.parent
    if step.outcomes and not step.outcomes.is_recorded(step):
        await step.outcomes.until_it_may_begin(step)
    stored: Values = {}
    last = None
    if not (reader.parent and reader.parent.is_shadowed(name)):
        stored, last = await attempt.flight.from_ledger(running_in, attempt.reads.load(name, checked=True))
    await attempt.take_turn(step)
    sight = reader.sight(name, stored, last)
    if sight == reader.last_read.get(name):  # a poll must not store a large value again and again
        attempt.replay.observe(reader, step.entry(READ, read=Read({}, repeats=True)))
        return reader.last_read[name]
    if attempt.reads.damaged.isdisjoint(stored):  # the journal must hold nothing that cannot be read back
        attempt.replay.observe(reader, step.entry(READ, read=sight.as_record()))
    return sight
