"""How an attempt follows its journal: which entries it has repeated, and whether it has diverged from them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from .._storage._journal import Journal
from .._storage._state import Reads
from .._values import _json
from .._values._errors import Cancelled, Diverged, Stalled
from .._values._records import ID, NOW, READ, SLEEP, TIMER, UNDO, VERSION, WAIT, Entry
from ._drift import explain, spellings
from ._flight import Flight
from ._frame import Frame
from ._naming import next_id
from ._step import Step

_MOST_STALLS = 15
Schema = Mapping[str, Any]
_NOT_HANDED_OVER = (NOW, ID, VERSION, UNDO)  # the code gets these without awaiting them


class Unbound(NamedTuple):
    entries: list[Entry]
    taken_from: list[tuple[list[Entry], int]]  # each list, and how many from its start


def version_id(frame: str, change: str) -> str:
    return _json.digest(f"{frame} version {change}".encode())


class Replay:
    def __init__(self, journal: Journal, reads: Reads, flight: Flight) -> None:
        self.unmatched: dict[str, Entry] = {}  # the entries that bind, and that this attempt has yet to repeat
        self.missing_effects: dict[str, Entry] = {}  # those of them that are effects
        self.aliases: dict[str, str] = {}
        self.versions: dict[str, dict[str, int]] = {}  # by their frame and their id
        self.is_acknowledged = False
        self.effects = 0  # that this attempt has repeated or started
        self._journal = journal
        self._reads = reads
        self._flight = flight
        self._below: dict[str, list[Entry]] = {}  # by each frame above them
        self._names: set[str] = set()
        self._held_calls: set[str] = set()
        self._sleeps: dict[str, dict[str, Entry]] = {}  # that are unmatched, by their parent
        self._pending_timers: dict[str, list[Entry]] = {}  # by their parent
        self._tentative: list[Entry] = []  # used by this attempt; they bind with its next effect or wait
        self._observed: dict[
            Frame, list[Entry]
        ] = {}  # the same, but they are worth nothing to a later attempt until then
        self._old_undos: dict[
            tuple[object, ...], dict[str, Entry]
        ] = {}  # not registered again, by their parent and tool
        self._new_undos: list[Entry] = []
        for entry in journal.entries.values():
            self._index(entry)

    def _index(self, entry: Entry) -> None:
        if entry.alias:
            self.aliases[entry.alias] = entry.id
        if entry.name == TIMER and not entry.done:
            self._pending_timers.setdefault(entry.path[-1], []).append(entry)
        if entry.name == VERSION:
            self.versions.setdefault(entry.path[-1], {})[entry.id] = int(bytes(entry.result))
        if entry.name == UNDO:
            self._old_undos.setdefault(_undo_kind(entry), {})[entry.id] = entry
        if not entry.binding and entry.effect == "none":
            return
        self.unmatched[entry.id] = entry
        self._names.add(entry.name)
        if entry.effect != "none":
            self.missing_effects[entry.id] = entry
        if entry.name == SLEEP:
            self._sleeps.setdefault(entry.path[-1], {})[entry.id] = entry
        for above in entry.path:
            self._below.setdefault(above, []).append(entry)

    # What the journal holds

    def holds(self, id: str) -> bool:
        """Whether an earlier attempt began this step, and the journal has anything of it."""
        return id in self._journal.entries or id in self._below

    def unmatched_below(self, frame: Frame) -> Iterator[Entry]:
        return (entry for entry in self._below.get(frame.id, ()) if entry.id in self.unmatched)

    def history_of(self, frame: Frame) -> list[Entry]:
        """The outcomes that the frame's code was handed, and has yet to be handed again, in their order."""
        own = [entry for entry in self.unmatched_below(frame) if entry.path[-1] == frame.id]
        handed = [entry for entry in own if entry.binding and entry.order and entry.name not in _NOT_HANDED_OVER]
        return sorted(handed, key=lambda entry: (entry.before or entry.order, not entry.before, entry.order))

    def pending_timers_of(self, frame: Frame) -> list[Entry]:
        return self._pending_timers.get(frame.id, [])

    def has_read_anew(self) -> bool:
        return self._journal.status.has_read_anew or self._journal.is_on_trial

    def has_left_out_a_wait(self) -> bool:
        return any(entry.name in (WAIT, SLEEP) or entry.abandoned for entry in self.unmatched.values())

    def has_yet_to_reach_a_wait(self) -> bool:
        """One that was under way when the last attempt stopped."""
        waits = (entry for entry in self.unmatched.values() if entry.name in (WAIT, SLEEP))
        return any(not (entry.done or entry.abandoned) for entry in waits)

    def unmatched_sleeps(self, parent: Frame) -> Iterable[Entry]:
        return self._sleeps.get(parent.id, {}).values()

    def identity_of(self, parent: Frame, name: str, spelt: list[bytes], args: Any, schema: Schema | None) -> bytes:
        """The first of a call's spellings, unless the journal has it under another, or with other defaults."""
        if name not in self._names or next_id(parent, name, spelt[0]) in self._journal.entries:
            return spelt[0]
        for others in (spelt[1:], spellings(args, schema) if schema else ()):
            for identity in others:
                if next_id(parent, name, identity) in self.unmatched:
                    return identity
        return spelt[0]

    def match(self, id: str, *, with_children: bool = False) -> None:
        """Count a step as repeated, and perhaps all that was done below it."""
        if not self.unmatched:
            return
        below = self._below.get(id, ()) if with_children else ()
        for each in (id, *(entry.id for entry in below)):
            entry = self.unmatched.pop(each, None)
            if entry and entry.name == SLEEP:
                del self._sleeps[entry.path[-1]][each]
            if self.missing_effects.pop(each, None):
                self.effects += 1
                self._reads.bind()
        self._flight.changed.fire()

    # What this attempt adds

    def record_unless_stopped(self, frame: Frame, entry: Entry) -> None:
        """A `finally` block also runs when its attempt is stopped. What it sees then is not what the turn sees."""
        if frame.in_once or not self._flight.stop:
            self.record(entry)

    def record(self, entry: Entry) -> None:
        self._journal.put(entry)
        if entry.binding:
            self._reads.bind()
        else:
            self._tentative.append(entry)

    def reuse(self, entry: Entry) -> None:
        """An entry that does not bind has answered a step of this attempt."""
        self._tentative.append(entry)

    def observe(self, frame: Frame, entry: Entry) -> None:
        if not (frame.in_once or self._flight.stop):  # a "once" call is never entered again
            self._observed.setdefault(frame, []).append(entry)

    def note_given_up(self, step: Step, name: str) -> None:
        earlier = self._journal.entries.get(step.id)
        if earlier and earlier.binding and earlier.order:
            return
        entry = msgspec.structs.replace(earlier or step.entry(name, done=False), binding=False)
        entry.abandoned = not entry.done
        step.stamp(entry)
        self.observe(step.parent, entry)

    def drop_observed(self, frame: Frame) -> None:
        self._observed.pop(frame, None)

    def forget_observed(self, frame: Frame) -> None:
        """The frame's code will be entered at another point, where its reads and timers count from one again."""
        self.drop_observed(frame)
        for entry in [*self._journal.entries.values()]:
            if entry.name in (READ, TIMER) and entry.done and entry.path[-1] == frame.id:
                self._journal.forget(entry.id)

    def observed_by(self, frame: Frame) -> list[Entry]:
        return self._observed.get(frame, [])

    def unbound(self) -> Unbound:
        """All that this attempt has seen and that does not bind yet."""
        # A tool that has made no call of its own has nothing to repeat, and is better off seeing the present.
        lists = [self._tentative, *(entries for frame, entries in self._observed.items() if frame.has_steps)]
        return Unbound([entry for entries in lists for entry in entries], [(each, len(each)) for each in lists])

    def note_bound(self, unbound: Unbound) -> None:
        for entries, length in unbound.taken_from:
            del entries[:length]

    def bind_unsaved(self) -> None:
        """Make all that has been seen bind with the next flush, whatever that is for."""
        for entry in self.unbound().entries:
            entry.binding = True
            self._journal.put(entry)

    def version(self, frame: Frame, change: str, latest: int) -> int:
        id = version_id(frame.id, change)
        entry = self._journal.entries.get(id)
        if entry is None:
            answer = 0 if self.has_passed(frame) else latest
            entry = Entry(id, VERSION, (*frame.path, frame.id), result=msgspec.Raw(b"%d" % answer))
            self.versions.setdefault(frame.id, {})[id] = answer
        if not entry.binding:
            self.record_unless_stopped(frame, entry)
        return int(bytes(entry.result))

    def has_passed(self, frame: Frame) -> bool:
        """Whether an earlier attempt went on from here to an effect or a wait that this one has not asked for yet."""
        if not self.unmatched:
            return False
        asked = frame.outcomes.open if frame.outcomes else {}
        depth = len(frame.path) + 1
        for entry in self.unmatched_below(frame):
            is_milestone = entry.effect != "none" or entry.child or entry.name in (WAIT, SLEEP)
            if is_milestone and (*entry.path, entry.id)[depth] not in asked:
                return True
        return False

    # Undo calls

    def register(self, frame: Frame, undo: Entry) -> bool:
        """Note an undo call. False if the journal had it already, or the attempt is only being stopped."""
        if not (frame.in_once or isinstance(self._flight.stop, Cancelled | None)):
            return False
        earlier = self._journal.entries.get(undo.id)
        if earlier:
            self._old_undos.get(_undo_kind(earlier), {}).pop(earlier.id, None)
        elif self._old_undos:
            self._new_undos.append(undo)
        if not (earlier and earlier.binding):
            self.record(earlier or undo)
        return earlier is None

    def replace_undos(self) -> None:
        """An undo call whose arguments differ from the last attempt's takes that one's place, or both would run."""
        if self.missing_effects:
            return
        for new in self._new_undos:
            left_out = self._old_undos.get(_undo_kind(new))
            if left_out:
                old = left_out.pop(min(left_out, key=lambda id: left_out[id].order))
                new.order = old.order
                self._journal.forget(old.id)
        self._new_undos.clear()

    # Divergence

    def acknowledge(self) -> None:
        self.is_acknowledged = True
        for entry in [*self._journal.entries.values()]:
            rests_on_reads = entry.seen or entry.arguments is not None or entry.name == READ
            if entry.effect == "none" and rests_on_reads:
                self._journal.forget(entry.id)
        self.unmatched.clear()
        self.missing_effects.clear()
        self._sleeps.clear()

    def note_held(self, frame: Frame) -> None:
        if frame.parent:
            self._held_calls.add(frame.id)

    def has_caught_up(self) -> bool:
        """Whether a new effect may start.

        A call that has been asked for again, and is held, cannot yet repeat the effects below it. Nothing may wait for
        those, since it may hold the very permit that the call needs. The edge still checks that they were repeated.
        """
        return all(not self._held_calls.isdisjoint(entry.path) for entry in self.missing_effects.values())

    def check_effects(self, instead: Entry | None = None, args: Any = None) -> None:
        if self.missing_effects:
            raise self._journal.diverged(explain([*self.missing_effects.values()], instead, args))

    def stall(self, place: str) -> Exception | None:
        """Why to stop a rerun whose next outcome is for a task that others keep from a lock. None if it is no use."""
        status = self._journal.status
        if status.stalls >= _MOST_STALLS:
            return None
        status.stalls += 1
        return Stalled(f"its rerun needs a lock that is held elsewhere, at {place}")

    def out_of_order(self, late: Entry, early: Entry, line: str | None) -> Diverged:
        where = f" at {line}" if line else ""
        return self._journal.diverged(
            f'this run of the turn asks for "{late.name}"{where} only after another task has had "{early.name}", '
            "where the first run had them in the other order"
        )


def _undo_kind(undo: Entry) -> tuple[object, ...]:
    return undo.path, _json.decode(undo.result)["tool"]
