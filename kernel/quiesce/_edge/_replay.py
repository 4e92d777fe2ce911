"""How an attempt follows its journal: which calls that answers, and whether the turn has diverged from it."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from .._storage._journal import Journal, arguments_changed
from .._storage._paging import span_named
from .._storage._state import Reads, replaces
from .._values import _json
from .._values._records import SLEEP, WAIT, Entry
from ._drift import explain, spellings
from ._flight import Flight
from ._frame import Frame

SIBLINGS_CATCH_UP = 0.02


class Replay:
    def __init__(self, journal: Journal, reads: Reads, flight: Flight) -> None:
        self.unmatched = {id: entry for id, entry in journal.entries.items() if entry.binding or entry.effect != "none"}
        self.tentative: list[Entry] = []  # used by this attempt; they bind with its next effect
        self._below: dict[str, list[Entry]] = {}  # by each call above them
        for entry in self.unmatched.values():
            for above in entry.path[1:]:
                self._below.setdefault(above, []).append(entry)
        self._adopting = False
        self._undos: set[str] = set()  # that this attempt has registered
        self._new_undos: list[Entry] = []
        self._journal, self._reads, self._flight = journal, reads, flight
        self._acknowledged = False
        self._in_order = True  # False once a call has waited in vain for one that came before it
        self._stale: set[str] = set()  # keys that have changed since a binding call read them

    async def answer(self, frame: Frame, args: Any = None) -> Entry | None:
        """If the journal can answer this call, stage again what it staged and return its entry."""
        entry, parent = self._journal.entries.get(frame.id), frame.parent
        assert parent
        if entry is None:
            return None
        if not entry.done:
            self._match(entry, with_children=entry.effect == "once")
            return None
        if entry.writes or entry.seen:
            await self.keep_order(frame, entry)
        for name in entry.seen:
            await self._flight.read(parent, name, checked=not entry.binding)
        changed = {name for name, seen in entry.seen.items() if _json.digest(parent.view(name)) != seen}
        if changed:
            changed.update(parent.inserted(changed, entry.seen))
        writes = entry.writes
        if not entry.binding:
            if changed or arguments_changed(entry, args):
                self._journal.reopen(entry)
                self._match(entry, with_children=False)
                return None
            self.tentative.append(entry)
        elif self._acknowledged:
            writes = {key: staged for key, staged in writes.items() if key not in changed}
        else:
            self._stale |= changed
        parent.merge(writes, entry)
        self._match(entry, with_children=True)
        return entry

    def pass_over(self, entry: Entry) -> None:
        """Count a call, and all that it made, as repeated."""
        self._match(entry, with_children=True)

    def _match(self, entry: Entry, *, with_children: bool) -> None:
        self.unmatched.pop(entry.id, None)
        below = [other for other in self._below.get(entry.id, ()) if with_children and other.id in self.unmatched]
        for other in below:
            del self.unmatched[other.id]
        if any(matched.effect != "none" for matched in (entry, *below)):
            self._reads.bind()
        self._flight.changed.fire()

    def as_recorded(self, parent: Frame, name: str, args: Mapping[str, Any], schema: Mapping[str, Any]) -> bytes:
        """A call's identity. One that has only written out a default since, or left one out, keeps the old one."""
        identity = _json.canonical(args)
        if parent.next_id(name, identity) in self._journal.entries:
            return identity
        if not any(entry.name == name for entry in self.unmatched.values()):
            return identity
        return next((old for old in spellings(args, schema) if parent.next_id(name, old) in self.unmatched), identity)

    async def adopt(self, frame: Frame, name: str) -> None:
        """Let a new call stand for the first of its name and parent that nothing else in this run claims."""

        def unclaimed() -> Entry | None:
            return next((e for e in self.unmatched.values() if (e.name, e.path) == (name, frame.path)), None)

        if frame.id in self._journal.entries:
            return
        if not self._adopting:
            await self._flight.hold(frame, lambda: not unclaimed(), SIBLINGS_CATCH_UP)
        if entry := unclaimed():
            frame.id, self._adopting = entry.id, True

    def version(self, frame: Frame, change: str, latest: int) -> int:
        entry = self._journal.entries.get(id := _json.digest(f"{frame.id} version {change}".encode()))
        if entry is None:
            ahead = (each for each in self.unmatched.values() if frame.id in each.path)
            has_passed = any(each.effect != "none" or each.child or each.name in (WAIT, SLEEP) for each in ahead)
            entry = Entry(id, "version()", frame.path, result=msgspec.Raw(b"%d" % (0 if has_passed else latest)))
        if not entry.binding:
            self.record(entry)
        return int(bytes(entry.result))

    def register(self, undo: Entry) -> bool:
        """Note an undo call. False if the journal had it already."""
        earlier = self._journal.entries.get(undo.id)
        self._undos.add(undo.id)
        self._new_undos += [] if earlier else [undo]
        if not (earlier and earlier.binding):
            self.record(earlier or undo)
        return earlier is None

    def replace_undos(self) -> None:
        """An undo call whose arguments differ from the last attempt's takes that one's place, or both would run."""
        if not self._new_undos or self.missing_effects():
            return
        left_out = [old for old in self._journal.undos()[::-1] if old.id not in self._undos]
        while self._new_undos:
            new = self._new_undos.pop(0)
            if old := next((old for old in left_out if _undo_kind(old) == _undo_kind(new)), None):
                left_out.remove(old)
                new.order = old.order
                self._journal.forget(old.id)

    async def keep_order(self, frame: Frame, entry: Entry) -> None:
        """Parallel calls that touch the same keys merge in the order in which they first did. A new one goes last."""
        unmatched = self.unmatched
        earlier = [
            other.id
            for other in unmatched.values()
            if 0 < other.order < (entry.order or math.inf)
            and (_overlap(other, entry) or _overlap(entry, other))
            and entry.id not in other.path
            and not any(unmatched[above].done for above in other.path if above in unmatched)  # it merges with that one
        ]
        if self._in_order and not await self._flight.hold(frame, lambda: unmatched.keys().isdisjoint(earlier)):
            self._in_order = False

    def record(self, entry: Entry) -> None:
        self._journal.put(entry)
        if entry.binding:
            self._reads.bind()
        else:
            self.tentative.append(entry)

    def stored(self, count: int) -> None:
        """The first tentative entries have become binding."""
        del self.tentative[:count]

    def acknowledge(self) -> None:
        self._acknowledged = True
        for entry in list(self._journal.entries.values()):
            if entry.effect == "none" and (entry.seen or entry.arguments is not None):
                self._journal.forget(entry.id)
        self.unmatched.clear()

    def missing_effects(self) -> list[Entry]:
        return [entry for entry in self.unmatched.values() if entry.effect != "none"]

    def check_effects(self, instead: Entry | None = None, args: Any = None) -> None:
        if missing := self.missing_effects():
            raise self._journal.diverged(explain(missing, instead, args))

    def check_writes(self, frame: Frame) -> set[str]:
        """Raise if the turn replaces a key on the strength of an old read. Returns the keys that it replaces."""
        replaced = {key for above in frame.lineage() for key, writes in above.writes.items() if replaces(writes)}
        if changed := sorted(self._stale & replaced):
            raise self._journal.diverged(f'"{changed[0]}" has changed since this turn read it, and the turn writes it')
        return replaced


def _undo_kind(undo: Entry) -> tuple[object, ...]:
    return undo.path, _json.decode(undo.result)["tool"]


def _overlap(writer: Entry, other: Entry) -> bool:
    collections = tuple(span_named(name).prefix for name in other.seen if name.endswith("/"))
    return any(key in other.writes or key in other.seen or key.startswith(collections) for key in writer.writes)
