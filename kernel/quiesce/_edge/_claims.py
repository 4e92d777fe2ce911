"""Which of a turn's writes rest on what it has read, so that none of them loses another writer's update.

A rerun sees its earlier reads again, however old they are. That is harmless until the turn replaces a key on the
strength of such a read. So each read leaves a claim on the value that it saw, and a key is put or deleted only while
the claims on it are true. A later read of the same key by the same code, as in a poll, takes the earlier one's place.
"""

from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

import msgspec

from .._storage._journal import Journal
from .._storage._state import Reads
from .._values._errors import Stale
from .._values._records import WAIT, Entry
from ._branches import FIRST
from ._frame import Frame
from ._sight import Sight
from ._step import Step

# Of each frame's latest writes. To check all each time would make a long turn quadratic, and the edge does check all.
_CHECKED_BEFORE_AN_EFFECT = 4


class _Claim:
    stale: Collection[str] = ()  # the keys that had changed already when the journal answered a call
    only: Collection[str] | None = None  # once it has been superseded, the keys that it still holds for
    is_wait = False

    def __init__(self, step: Step, sight: Sight, *, is_call: bool = False) -> None:
        self.sight = sight
        self.branch = step.branch or FIRST
        self.entry = None if is_call else step.id  # that a conflict can make the next attempt read again

    def holds_for(self, key: str) -> bool:
        return self.sight.covers(key) if self.only is None else key in self.only

    def is_true(self, key: str, value: bytes | None) -> bool:
        if self.is_wait and value is None:  # another turn that waited for it has cleared it away
            return True
        return self.sight.stored.get(key) == value


class Claims:
    def __init__(self, journal: Journal, reads: Reads) -> None:
        self._journal = journal
        self._reads = reads
        self._latest: dict[Frame, dict[tuple[str, str], list[_Claim]]] = {}  # by the tool that read, and the name
        self._all: dict[Frame, list[_Claim]] = {}
        self._on_key: dict[str, list[_Claim]] = {}
        self._on_span: dict[_Claim, None] = {}
        self._derived: dict[str, list[str]] = {}  # the entries of reads that saw what the turn had staged for a key
        self._keyed_calls: list[tuple[str, Any]] = []
        self._staked: dict[str, bytes | None] = {}  # the keys that have been checked, with their values then

    def add_read(self, step: Step, sight: Sight) -> None:
        frame = step.parent
        if frame.parent and frame.parent.is_shadowed(sight.name):
            self._derived.setdefault(sight.name, []).append(step.id)
        else:
            self._add(frame, "", _Claim(step, sight))

    def add_wait(self, step: Step, key: str, value: bytes) -> None:
        if not step.parent.is_shadowed(key):
            claim = _Claim(step, Sight(key, {key: value}, None, {key: value}))
            claim.is_wait = True
            self._add(step.parent, "", claim)

    def add_call(self, step: Step, tool: str, sight: Sight, stale: Collection[str] = ()) -> None:
        """A call that has finished had read something."""
        if stale or not step.parent.is_shadowed(sight.name):
            claim = _Claim(step, sight, is_call=True)
            claim.stale = stale
            self._add(step.parent, tool, claim)

    def add_keyed_call(self, entry: Entry, args: Any) -> None:
        """The journal answers such a call whatever its arguments, which may come from a read."""
        if entry.effect == "none" and self._latest:
            self._keyed_calls.append((entry.id, args))

    def drop(self, frame: Frame) -> None:
        self._latest.pop(frame, None)
        for claim in self._all.pop(frame, ()):
            claim.only = ()
            self._on_span.pop(claim, None)

    def _add(self, frame: Frame, tool: str, claim: _Claim) -> None:
        latest = self._latest.setdefault(frame, {})
        standing = [claim]
        for earlier in latest.get((tool, claim.sight.name), ()):
            if _is_still_in_use(frame, earlier, claim):
                standing.append(earlier)
            else:
                self._supersede(frame, earlier)
        latest[tool, claim.sight.name] = standing
        if frame.parent:
            self._all.setdefault(frame, []).append(claim)
        if claim.sight.is_span:
            self._on_span[claim] = None
        else:
            self._index(claim.sight.name, claim)

    def _supersede(self, frame: Frame, claim: _Claim) -> None:
        """What has been written on the strength of it still rests on it."""
        sight = claim.sight
        written = (key for above in frame.lineage() for key in above.writes) if sight.is_span else [sight.name]
        claim.only = {key for key in written if sight.covers(key) and frame.is_shadowed(key)}
        if sight.is_span:
            del self._on_span[claim]
            for key in claim.only:
                self._index(key, claim)

    def _index(self, key: str, claim: _Claim) -> None:
        standing = [other for other in self._on_key.get(key, ()) if other.holds_for(key)]
        self._on_key[key] = [*standing, claim]

    def _on(self, key: str) -> list[_Claim]:
        return [claim for claim in (*self._on_key.get(key, ()), *self._on_span) if claim.holds_for(key)]

    async def check_all(self, root: Frame) -> set[str]:
        return await self._check(root, root.writes)

    async def check_latest(self, frames: Iterable[Frame]) -> set[str]:
        staked: set[str] = set()
        for frame in frames:
            staked |= await self._check(frame, islice(reversed(frame.writes), _CHECKED_BEFORE_AN_EFFECT))
        return staked

    async def _check(self, frame: Frame, keys: Iterable[str]) -> set[str]:
        """Raise if the frame replaces one of the keys against a claim. Returns those that a commit must guard."""
        if not (self._on_key or self._on_span):
            return set()
        staked = {key: claims for key in keys if frame.shadows(key) and (claims := self._on(key))}
        for key, claims in staked.items():
            if any(key in claim.stale for claim in claims):
                raise self._journal.diverged(f'"{key}" has changed since this turn read it, and the turn writes it')
        values = await self._reads.values_of(staked)
        self._staked |= values
        changed = [key for key in staked if not all(claim.is_true(key, values[key]) for claim in staked[key])]
        if changed:
            raise Stale(changed)
        return {*staked}

    def read_again(self, changed: Iterable[str]) -> None:
        """After a conflict, let the next attempt take the new values of those keys that the turn replaces.

        It must still repeat its effects, so it commits only what it would have done had it read them at first.
        """
        journal = self._journal
        is_any_read_again = False
        for key in self._staked.keys() & changed:
            for id in [*(claim.entry for claim in self._on(key)), *self._derived.get(key, ())]:
                entry = journal.entries.get(id or "")
                value = self._staked[key]
                if entry and entry.name != WAIT:
                    journal.put(msgspec.structs.replace(entry, done=False, read=None))
                elif entry and value is not None:
                    journal.put(msgspec.structs.replace(entry, result=msgspec.Raw(value)))
                is_any_read_again |= entry is not None
        for id, args in self._keyed_calls if is_any_read_again else ():
            journal.recheck_arguments(id, args)


def _is_still_in_use(frame: Frame, earlier: _Claim, later: _Claim) -> bool:
    """Whether a read was another task's, which may yet write what it makes of it."""
    if frame.outcomes is None or later.branch.startswith(earlier.branch):
        return False
    return frame.outcomes.branches.is_running(earlier.branch)
