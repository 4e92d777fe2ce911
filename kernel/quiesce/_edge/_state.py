"""The ledger's keys, as a turn reads and writes them."""

from functools import partial

from .._storage._state import Writes
from .._storage._state_protocol import StagingState
from .._values._records import READ, Read
from ._attempt import Attempt
from ._frame import Frame, Unacted
from ._naming import name_observation
from ._performing import perform
from ._sight import Sight, Values, sight_of
from ._step import Step


class TurnState(StagingState):
    """A turn sees its own writes at once. It sees other writers' only after a wait: until then its reads repeat."""

    def __init__(self, attempt: Attempt, frame: Frame) -> None:
        self._attempt = attempt
        self._frame = frame

    def _staged(self) -> Writes:
        self._attempt.flight.check_open(self._frame)
        return self._frame.writes

    async def _value(self, key: str) -> bytes | None:
        return self._frame.with_own_writes(await self._read(key)).get(key)

    async def _page(self, span: str) -> tuple[Values, str | None]:
        sight = await self._read(span)
        return self._frame.with_own_writes(sight), sight.last

    async def _read(self, name: str) -> Sight:
        attempt = self._attempt
        sight = self._frame.known.get(name)
        if sight:
            return sight
        step = name_observation(attempt, self._frame, name)
        if step.outcomes is None:
            return await _read(attempt, step, name, self._frame)
        return await perform(attempt, step, "read", partial(_read, attempt, step, name), entry_name=None)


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
