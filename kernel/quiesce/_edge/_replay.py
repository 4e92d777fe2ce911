"""Answering a call from the journal."""

import math
from typing import Any

from .._values import _json
from .._values._records import Entry
from ._attempt import Attempt
from ._frame import Frame


async def replay(attempt: Attempt, frame: Frame, args: Any = None) -> Entry | None:
    """If the journal can answer this call, stage again what it staged and return its entry."""
    entry, parent = attempt.journal.entries.get(frame.id), frame.parent
    assert parent
    if entry is None:
        return None
    if not entry.done:
        match(attempt, entry, with_children=entry.effect == "once")
        return None
    if entry.writes or entry.seen:
        await keep_order(attempt, frame, entry)
    for name in entry.seen:
        await attempt.read(parent, name, checked=not entry.binding)
    changed = {name for name, seen in entry.seen.items() if _json.digest(parent.view(name)) != seen}
    if changed:
        changed.update(parent.inserted(changed, entry.seen))
    writes = entry.writes
    if not entry.binding:
        if changed or (entry.arguments is not None and entry.arguments != _json.digest(_json.canonical(args))):
            attempt.journal.reopen(entry)
            match(attempt, entry, with_children=False)
            return None
        attempt.tentative.append(entry)
    elif attempt.acknowledged:
        writes = {key: staged for key, staged in writes.items() if key not in changed}
    else:
        attempt.stale |= changed
    parent.merge(writes, entry)
    match(attempt, entry, with_children=True)
    return entry


def match(attempt: Attempt, entry: Entry, *, with_children: bool) -> None:
    attempt.unmatched.pop(entry.id, None)
    below = [other for other in attempt.unmatched.values() if entry.id in other.path] if with_children else []
    for other in below:
        del attempt.unmatched[other.id]
    if any(matched.effect != "none" for matched in (entry, *below)):
        attempt.reads.bind()
    attempt.changed.fire()


async def keep_order(attempt: Attempt, frame: Frame, entry: Entry) -> None:
    """Parallel calls that touch the same keys must merge in the order in which they first did. A new one goes last."""
    unmatched = attempt.unmatched
    earlier = [
        other.id
        for other in unmatched.values()
        if 0 < other.order < (entry.order or math.inf)
        and (_overlap(other, entry) or _overlap(entry, other))
        and entry.id not in other.path
        and not any(unmatched[above].done for above in other.path if above in unmatched)  # it merges with that one
    ]
    if attempt.in_order and not await attempt.hold(frame, lambda: not any(id in unmatched for id in earlier)):
        attempt.in_order = False


def _overlap(writer: Entry, other: Entry) -> bool:
    collections = tuple(name for name in other.seen if name.endswith("/"))
    return any(key in other.writes or key in other.seen or key.startswith(collections) for key in writer.writes)
