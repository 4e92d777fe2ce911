"""Which of a turn's writes rest on what it has read, so that none of them loses another writer's update.

A rerun sees its earlier reads again, however old they are. That is harmless until the turn replaces a key on the
strength of such a read. So each read leaves a claim on the value that it saw, and a key is put or deleted only while
the claims on it are true.

Code that reads a key again after a wait may be polling it, or may still be using the first value. So before it puts
the key, it gets a trial: a rerun in which the earlier reads give the new value. If that leaves out a wait, they were a
poll, and stand as they were.
"""

from collections.abc import Collection, Iterable
from itertools import dropwhile, islice
from typing import Any

import msgspec

from .._storage._journal import Journal
from .._storage._state import Reads
from .._values._errors import Conflict, Stale
from .._values._records import READ, WAIT, Entry
from ._branches import FIRST
from ._frame import Frame
from ._replay import Replay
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
        self.entry = step.id
        self.is_call = is_call  # which has finished, so a conflict cannot simply have it read again

    def holds_for(self, key: str) -> bool:
        return self.sight.covers(key) if self.only is None else key in self.only

    def is_true(self, key: str, value: bytes | None) -> bool:
        if key in self.stale:
            return False
        if self.is_wait and value is None:  # another turn that waited for it has cleared it away
            return True
        return self.sight.stored.get(key) == value


class Claims:
    def __init__(self, journal: Journal, reads: Reads, replay: Replay) -> None:
        self._journal = journal
        self._replay = replay
        self._reads = reads
        self._latest: dict[Frame, dict[tuple[str, str], list[_Claim]]] = {}  # by the tool that read, and the name
        self._all: dict[Frame, list[_Claim]] = {}
        self._on_key: dict[str, list[_Claim]] = {}
        self._on_span: dict[_Claim, None] = {}
        self._superseded: dict[str, list[_Claim]] = {}
        self._doubted: dict[str, list[Entry]] = {}  # by key, the entries of those that a trial must try
        self._derived: dict[str, list[str]] = {}  # the entries of reads that saw what the turn had staged for a key
        self._in_finished_calls: list[_Claim] = []  # reads whose claims have passed to the call that made them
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
        if self._latest:
            self._keyed_calls.append((entry.id, args))

    def drop(self, frame: Frame) -> None:
        self._latest.pop(frame, None)
        for claim in self._all.pop(frame, ()):
            claim.only = ()
            self._on_span.pop(claim, None)
            if not claim.is_call:
                self._in_finished_calls.append(claim)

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
        for key in {*(sight.stored if sight.is_span else [sight.name])} - {*claim.only}:
            self._superseded.setdefault(key, []).append(claim)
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
        return await self._check(root, root.writes, is_edge=True)

    async def check_latest(self, frames: Iterable[Frame]) -> set[str]:
        staked: set[str] = set()
        for frame in frames:
            staked |= await self._check(frame, islice(reversed(frame.writes), _CHECKED_BEFORE_AN_EFFECT))
        return staked

    async def check_unacted(self, call: Frame) -> None:
        """Before an effect that a hook has kept waiting, check the reads that led to it, as if it had not waited.

        The code cannot see that wait, and so cannot read again after it.
        """
        frames = [*dropwhile(lambda frame: not frame.waited_in_a_hook, call.lineage())][1:]
        changed = []
        for read in [read for frame in frames for read in frame.unacted if read.effects == self._replay.effects]:
            entry = self._journal.entries.get(read.entry)
            if entry and read.sight.shown == read.sight.stored:
                stored, _ = await self._reads.load(read.sight.name, checked=True)
                if stored != read.sight.stored:
                    self._journal.put(_to_read_again(entry, None))
                    self._journal.status.has_read_anew = True
                    changed.append(read.sight.name)
        if changed:
            raise Stale(changed)

    async def _check(self, frame: Frame, keys: Iterable[str], *, is_edge: bool = False) -> set[str]:
        """Raise if the frame replaces one of the keys against a claim. Returns those that a commit must guard."""
        if self.has_failed_trial():
            raise Conflict("the reads that were tried again were a poll")
        self._journal.keep_trial()
        if not (self._on_key or self._on_span):
            return set()
        staked = {key: claims for key in keys if frame.shadows(key) and (claims := self._on(key))}
        for key, claims in staked.items():
            if any(key in claim.stale for claim in claims):
                raise self._lost_update(key)
        values = await self._reads.values_of(staked)
        self._staked |= values
        changed = [key for key in staked if not all(claim.is_true(key, values[key]) for claim in staked[key])]
        for key in [key for key in changed if _clears_a_signal(frame, key, staked[key], values[key])]:
            changed.remove(key)
            del staked[key]
            if is_edge:  # as if the key had been set again after this turn
                del frame.writes[key]
        for key in self._superseded.keys() & staked.keys():
            if any(kind == "put" for kind, _ in frame.writes[key]) and self._doubt(key, values[key]):
                changed.append(key)
        if changed:
            raise Stale(changed)
        return {*staked}

    def _doubt(self, key: str, value: bytes | None) -> bool:
        """Whether earlier reads of a key saw another value, and are not known to have been a poll."""
        untrue = [claim for claim in self._superseded[key] if not claim.is_true(key, value)]
        entries = [entry for claim in untrue if (entry := self._journal.entries.get(claim.entry)) and not entry.polled]
        if any(entry.effect != "none" for entry in entries):
            raise self._lost_update(key)
        self._doubted[key] = entries
        return bool(entries)

    def _lost_update(self, key: str) -> Exception:
        return self._journal.diverged(f'"{key}" has changed since this turn read it, and the turn writes it')

    def has_failed_trial(self) -> bool:
        """If so, the journal is as it was before the trial."""
        if not (self._journal.is_on_trial and self._replay.has_left_out_a_wait()):
            return False
        self._journal.undo_trial()
        return True

    def read_again(self, changed: Iterable[str]) -> None:
        """After a conflict, let the next attempt take the new values of those keys that the turn replaces.

        It must still repeat its effects, so it commits only what it would have done had it read them at first.
        """
        journal = self._journal
        keys = self._staked.keys() & changed
        is_any_read_again = False
        for key in keys:
            own = [claim for claim in self._on(key) if not claim.is_call] + self._in_calls_that_run_again(key)
            for id in [*(claim.entry for claim in own), *self._derived.get(key, ())]:
                entry = journal.entries.get(id)
                if entry:
                    journal.put(_to_read_again(entry, self._staked[key]))
                    is_any_read_again = True
        tried = [(entry, self._staked[key]) for key in keys for entry in self._doubted.get(key, ())]
        if tried:
            journal.begin_trial([entry for entry, _ in tried], [_to_read_again(*each) for each in tried])
        journal.status.has_read_anew |= is_any_read_again
        for id, args in self._keyed_calls if is_any_read_again or tried else ():
            journal.recheck_arguments(id, args)

    def _in_calls_that_run_again(self, key: str) -> list[_Claim]:
        """A call that does not bind is entered again. If its reads stood, it would lose like this for ever."""
        entries = self._journal.entries
        calls = [entries.get(claim.entry) for claim in self._on(key) if claim.is_call]
        unbound = {call.id for call in calls if call and not call.binding}
        reads = [claim for claim in self._in_finished_calls if claim.sight.covers(key) and claim.entry in entries]
        return [claim for claim in reads if not unbound.isdisjoint(entries[claim.entry].path)]


def _clears_a_signal(frame: Frame, key: str, claims: list[_Claim], value: bytes | None) -> bool:
    """Whether the frame only deletes a key that it waited for. A list may have been added to, and so be half new."""
    only_deletes = all(kind == "delete" for kind, _ in frame.writes[key])
    return only_deletes and all(claim.is_wait for claim in claims) and not (value or b"").startswith(b"[")


def _to_read_again(entry: Entry, value: bytes | None) -> Entry:
    if entry.name == READ:
        return msgspec.structs.replace(entry, done=False, read=None)
    if entry.name == WAIT:
        return msgspec.structs.replace(entry, result=msgspec.Raw(value or entry.result))
    return msgspec.structs.replace(entry, binding=False)  # a call whose reads are then compared


def _is_still_in_use(frame: Frame, earlier: _Claim, later: _Claim) -> bool:
    """Whether a read was another task's, which may yet write what it makes of it."""
    if frame.outcomes is None or later.branch.startswith(earlier.branch):
        return False
    return frame.outcomes.branches.is_running(earlier.branch)
