"""Answering a call, a send or a wait from the journal."""

from typing import Any

from .._storage._journal import arguments_changed
from .._values._records import Entry
from ._attempt import Attempt
from ._frame import Frame
from ._sight import Sight
from ._step import Step


async def answer(attempt: Attempt, step: Step, frame: Frame, args: Any = None) -> Entry | None:
    """If the journal can answer this step, stage again what it staged and return its entry."""
    replay = attempt.replay
    entry = attempt.journal.entries.get(step.id)
    if entry is None:
        return None
    if not entry.done:
        replay.match(entry.id, with_children=entry.effect == "once")
        return None

    stored = await _load(attempt, frame, entry)
    await attempt.take_turn(step)
    parent = step.parent
    sights = [parent.sight_below(each.name, each.stored, each.last) for each in stored]
    changed = {sight.name: _changed(sight, entry) for sight in sights}
    all_changed = {key for keys in changed.values() for key in keys}
    if entry.recheck and entry.effect != "none" and arguments_changed(entry, args):
        cause = f'the arguments of its call to "{entry.name}" rest on a key that has changed, and that it writes'
        await attempt.flight.abandon(frame, attempt.journal.diverged(cause))
    is_stale = not entry.binding and bool(all_changed)
    if is_stale or ((entry.recheck or not entry.binding) and arguments_changed(entry, args)):
        attempt.journal.reopen(entry)
        replay.match(entry.id)
        attempt.pass_turn(step)
        return None

    if not entry.binding:
        step.stamp(entry)
        replay.reuse(entry)
    elif not entry.order:  # a send, which is stored before its caller is told
        step.stamp(entry)
        attempt.journal.put(entry)
    writes = entry.writes
    if replay.is_acknowledged:
        writes = {key: staged for key, staged in writes.items() if key not in all_changed}
    for sight in sights:
        parent.note_read_below(sight)
        attempt.claims.add_call(step, entry.name, sight, () if replay.is_acknowledged else changed[sight.name])
    parent.merge(writes, entry)
    if entry.waited:
        parent.note_wait_ended()
    replay.match(entry.id, with_children=True)
    return entry


async def _load(attempt: Attempt, frame: Frame, entry: Entry) -> list[Sight]:
    """What the ledger now holds of the spans that a call read, and of the keys outside them."""

    async def load(name: str) -> Sight:
        if frame.is_shadowed(name):
            return Sight(name, {}, None, {})
        stored, last = await attempt.flight.from_ledger(frame, attempt.reads.load(name, checked=not entry.binding))
        return Sight(name, stored, last, stored)

    if not entry.seen:
        return []
    spans = [await load(name) for name in entry.seen if name.endswith("/")]
    keys = [name for name in entry.seen if not name.endswith("/")]
    return spans + [await load(key) for key in keys if not any(span.covers(key) for span in spans)]


def _changed(sight: Sight, entry: Entry) -> list[str]:
    """The keys of a sight, and its span, that are not as the call saw them."""
    now = sight.digests()
    if now[sight.name] == entry.seen[sight.name]:
        return []
    keys = {*now, *(name for name in entry.seen if not name.endswith("/") and sight.covers(name))}
    return [key for key in keys if now.get(key, "") != entry.seen.get(key, "")]
