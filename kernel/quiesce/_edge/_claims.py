"""Which of a turn's writes rest on what it has read, so that none of them loses another writer's update.

A rerun sees its earlier reads again, however old they are. That is harmless until the turn replaces a key on the
strength of such a read. So each read leaves a claim on the value that it saw, and a key is put or deleted only while
the claims on it are true. A later read of the same key by the same code, as in a poll, takes the earlier one's place.
"""

from collections.abc import Collection, Iterable
from itertools import islice

import msgspec

from .._storage._journal import Journal
from .._storage._state import Reads
from .._values._errors import Stale
from ._frame import Frame
from ._sight import Sight

_CHECKED_BEFORE_AN_EFFECT = (
    32  # of each frame's latest writes. To check all each time would make a long turn quadratic.
)


class _Claim:
    def __init__(self, sight: Sight, read_entry: str | None, stale: Collection[str]) -> None:
        self.sight = sight
        self.read_entry = read_entry  # None if a call that has finished made the read
        self.stale = stale  # the keys that had changed already when the journal answered that call
        self.only: Collection[str] | None = None  # once it has been superseded, the keys that it still holds for

    def holds_for(self, key: str) -> bool:
        return self.sight.covers(key) if self.only is None else key in self.only


class Claims:
    def __init__(self, journal: Journal, reads: Reads) -> None:
        self._journal = journal
        self._reads = reads
        self._latest: dict[Frame, dict[tuple[str, str], _Claim]] = {}  # by the tool that read, or "", and the name
        self._all: dict[Frame, list[_Claim]] = {}
        self._on_key: dict[str, list[_Claim]] = {}
        self._on_span: dict[_Claim, None] = {}
        self._derived: dict[str, list[str]] = {}  # the entries of reads that saw what the turn had staged for a key
        self._staked: set[str] = set()

    def add_read(self, frame: Frame, sight: Sight, entry: str) -> None:
        """The frame's own code has read something."""
        if frame.parent and frame.parent.is_shadowed(sight.name):
            self._derived.setdefault(sight.name, []).append(entry)
        else:
            self._add(frame, "", _Claim(sight, entry, ()))

    def add_call(self, frame: Frame, tool: str, sight: Sight, stale: Collection[str] = ()) -> None:
        """A call that the frame made has read something."""
        if stale or not frame.is_shadowed(sight.name):
            self._add(frame, tool, _Claim(sight, None, stale))

    def note_waited_for(self, frame: Frame, key: str) -> None:
        """The wait has shown the frame a newer value."""
        if claim := self._latest.get(frame, {}).pop(("", key), None):
            self._supersede(frame, claim)

    def drop(self, frame: Frame) -> None:
        self._latest.pop(frame, None)
        for claim in self._all.pop(frame, ()):
            claim.only = ()
            self._on_span.pop(claim, None)

    def _add(self, frame: Frame, tool: str, claim: _Claim) -> None:
        latest = self._latest.setdefault(frame, {})
        if earlier := latest.get((tool, claim.sight.name)):
            self._supersede(frame, earlier)
        latest[tool, claim.sight.name] = claim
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
        self._staked.update(staked)
        changed = []
        for key, claims in staked.items():
            if any(key in claim.stale for claim in claims):
                raise self._journal.diverged(f'"{key}" has changed since this turn read it, and the turn writes it')
            value = await self._reads.value_of(key)
            if any(claim.sight.stored.get(key) != value for claim in claims):
                changed.append(key)
        if changed:
            raise Stale(changed)
        return {*staked}

    def read_again(self, changed: Iterable[str]) -> None:
        """After a conflict, let the next attempt take the new values of those keys that the turn replaces.

        It must still repeat its effects, so it commits only what it would have done had it read them at first.
        """
        for key in self._staked.intersection(changed):
            for id in [*(claim.read_entry for claim in self._on(key)), *self._derived.get(key, ())]:
                if entry := self._journal.entries.get(id or ""):
                    self._journal.put(msgspec.structs.replace(entry, done=False, read=None))
