"""What a turn's record keeps of the effects that tools made: a digest, or all if the tool has said `keep_calls`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from .._mounts._tool import Tool
from .._storage._journal import Journal
from .._values import _json
from .._values._records import NULL, Entry, KeptCall, PastEffect
from ._drift import sketch, spellings
from ._frame import Frame

_LARGEST = 32 << 10  # of one call's arguments, or its result
_ROOM = 256 << 10  # for those of one turn
_MOST_DIGESTS = 1000


def kept_call(caller: Frame, tool: Tool | None, args: object) -> KeptCall | None:
    if caller.keeps_calls_as is None or tool is None or tool.kind != "tool":
        return None
    arguments = _json.dumps(args)
    return KeptCall(caller.keeps_calls_as, caller.name, msgspec.Raw(arguments) if len(arguments) <= _LARGEST else NULL)


def has_staged(entry: Entry) -> bool:
    return bool(entry.writes or entry.events or entry.deliveries)


def argument_digests(args: Mapping[str, Any], schema: Mapping[str, Any]) -> set[str]:
    """What the `digest` of a `PastEffect` may be if it had these arguments, with or without their defaults."""
    return {_digest(sketch(_json.decode(spelling))) for spelling in spellings(args, schema)}


def _digest(sketched: Any) -> str:
    return _json.digest(_json.canonical(sketched))


def kept_calls(journal: Journal, *, is_committed: bool) -> list[tuple[str, PastEffect]]:
    if not [entry for entry in journal.entries.values() if entry.kept or len(entry.path) > 1]:
        return []
    return _whole(journal, is_committed) + _digested(journal)


def _digested(journal: Journal) -> list[tuple[str, PastEffect]]:
    """A tool's own arguments and results may be secret."""
    nested = [each for each in journal.entries.values() if len(each.path) > 1 and each.sketch is not None]
    acted = journal.calls_that_acted() if nested else set()
    found = []
    for entry in nested:
        caller = journal.entries.get(entry.path[-1])
        if caller and entry.id in acted and not entry.kept and not entry.name.endswith(")"):
            found.append(("", PastEffect(entry.name, None, caller=caller.name, digest=_digest(entry.sketch))))
    return found[:_MOST_DIGESTS]


def _whole(journal: Journal, is_committed: bool) -> list[tuple[str, PastEffect]]:
    """Those that there is no room for are named once, without their arguments."""
    entries = [(entry, entry.kept) for entry in journal.entries.values() if entry.kept]
    acted = journal.calls_that_acted() if entries else set()
    whole = []
    named = {}
    room = _ROOM
    for entry, kept in entries:
        if entry.id not in acted and not (is_committed and _commits_what_it_staged(journal, entry)):
            continue
        size = len(kept.arguments) + len(entry.result) + len(entry.error.message if entry.error else "")
        if kept.arguments == NULL or len(entry.result) > _LARGEST or size > room:
            named[kept.label, kept.caller, entry.name] = PastEffect(entry.name, None, caller=kept.caller)
            continue
        room -= size
        whole.append((kept.label, _effect_of(entry, kept)))
    return whole + [(label, effect) for (label, _, _), effect in named.items()]


def _commits_what_it_staged(journal: Journal, entry: Entry) -> bool:
    """A caller that fails drops what its calls have staged."""
    callers = [journal.entries.get(id) for id in entry.path[1:]]
    return has_staged(entry) and all(each and each.done and not each.error for each in callers)


def _effect_of(entry: Entry, kept: KeptCall) -> PastEffect:
    arguments = _json.decode(kept.arguments)
    if entry.done and not entry.error:
        return PastEffect(entry.name, arguments, _json.decode(entry.result), caller=kept.caller)
    said = entry.error.message if entry.error else f'"{entry.name}" was interrupted, so its outcome is unknown'
    return PastEffect(entry.name, arguments, said, failed=True, caller=kept.caller)
