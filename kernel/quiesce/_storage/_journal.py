"""The journal of one unfinished turn. It outlives each attempt, in memory and in the session's log."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from .._values import _json
from .._values._decoding import UNREADABLE
from .._values._errors import CallError, Denied, Diverged, OutcomeUnknown, leaves
from .._values._records import TIMER, UNDO, Entry, LogEntry, Progress, Status, Tally, Usage

_ERRORS = {error.code: error for error in (Denied, OutcomeUnknown)}
_ENTRY = "_quiesce_entry"  # on an error, the id of the entry that holds it


def _digest(args: Any) -> str | None:
    try:
        return _json.digest(_json.canonical(args))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def arguments_changed(entry: Entry, args: Any) -> bool:
    """Of a keyed call. Arguments with no JSON form cannot be compared, so they count as changed."""
    return entry.arguments is not None and entry.arguments != _digest(args)


def outcome_of(entry: Entry, cause: BaseException | None = None) -> msgspec.Raw:
    """Return a finished call's result, or raise its error."""
    problem = entry.error
    if problem:
        error = _ERRORS.get(problem.code, CallError)(problem.message, code=problem.code, retry=problem.retry)
        error.detail = problem.detail
        error.data = problem.data
        setattr(error, _ENTRY, entry.id)
        raise error from cause
    return entry.result


def is_of_a_call(error: BaseException) -> bool:
    """Whether a call raised it, from its entry."""
    return hasattr(error, _ENTRY)


class _Trial(NamedTuple):
    entries: dict[str, Entry]  # of the journal before it
    unsaved: dict[str, Entry | None]
    tried: list[Entry]
    instead: list[Entry]


class Journal:
    def __init__(self, turn: str, entries: Iterable[Entry] = (), records: Iterable[Progress] = ()) -> None:
        self.turn = turn
        self.entries = {entry.id: entry for entry in entries}
        self.usage: list[Usage] = []
        self.status = Status()
        self.damaged = False
        self.log: list[bytes] = []  # what the turn had staged when it last waited, for readers
        self.since: dict[str, float] = {}  # when each wait of its last park began
        for record in records:
            for id in record.forget:
                self.entries.pop(id, None)
            self.entries.update((entry.id, entry) for entry in record.entries)
            self.usage += record.usage
            self.status = record.status
            self.note_since()
            self.note_log_stored()
            self.damaged |= record.nonce == UNREADABLE
        self._last_order = max((entry.order for entry in self.entries.values()), default=0)
        self.divergence: Diverged | None = None
        self.unsaved: dict[str, Entry | None] = {}  # None for an entry to forget
        self.usage_saved = len(self.usage)
        self._new_children = [session for session, _ in self.children()]
        self._trial: _Trial | None = None
        self._keyed: list[tuple[Entry, Any]] = []

    def note_since(self) -> None:
        if self.status.waits:
            self.since = {wait.key: wait.since for wait in self.status.waits}

    def put(self, entry: Entry) -> None:
        if entry.done and not entry.order:
            entry.order = self.next_order()
        self.entries[entry.id] = entry
        self.unsaved[entry.id] = entry
        if entry.child:
            self._new_children.append(entry.child[0])

    def next_order(self) -> int:
        self._last_order += 1
        return self._last_order

    def forget(self, id: str) -> None:
        self.entries.pop(id, None)
        self.unsaved[id] = None

    def mark_saved(self, saved: Mapping[str, Entry | None], usage: int, binding: Iterable[Entry]) -> None:
        self.usage_saved += usage
        for entry in binding:
            entry.binding = True
            self.entries[entry.id] = entry
        for id, stored in saved.items():
            if self.unsaved.get(id) is stored:  # or it changed again during the flush
                del self.unsaved[id]

    def log_change(self, staged: Sequence[LogEntry], unchanged: int) -> tuple[int, list[msgspec.Raw]] | None:
        """What a wait stores of the log, so that a turn which waits often does not store all of it each time.

        The first `unchanged` entries are known to be stored.
        """
        entries = [*map(_json.dumps, staged[unchanged:])]
        stored = self.log[unchanged:]
        if entries == stored:
            return None
        same = 0
        while same < min(len(entries), len(stored)) and entries[same] == stored[same]:
            same += 1
        return unchanged + same, [*map(msgspec.Raw, entries[same:])]

    def note_log_stored(self) -> None:
        if self.status.log:
            kept, added = self.status.log
            self.log[kept:] = map(bytes, added)
            self.status.log = None

    def reopen(self, entry: Entry) -> None:
        """Let a call run again. That its effect once started is not forgotten."""
        if entry.effect == "none":
            self.forget(entry.id)
        else:
            started = Entry(entry.id, entry.name, entry.path, entry.effect, done=False, binding=True)
            if entry.error:
                started.time = entry.time  # set only if it failed in doubt
            started.kept = entry.kept
            self.put(msgspec.structs.replace(started, branch=entry.branch, alias=entry.alias, line=entry.line))

    def remember_arguments(self, entry: Entry, args: Any) -> None:
        """A keyed call's arguments can be very large, so they are digested only if the turn reruns."""
        entry.arguments = ""
        self._keyed.append((entry, args))

    def recheck_arguments(self, id: str, args: Any) -> None:
        """Have the next attempt make a keyed call again, though it binds, unless it has the same arguments."""
        entry = self.entries.get(id)
        if entry:
            self.put(msgspec.structs.replace(entry, recheck=True, arguments=_digest(args)))

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    def begin_trial(self, tried: list[Entry], instead: list[Entry]) -> None:
        """Put other entries in the place of some, in memory alone. The calls above them are entered again."""
        self._trial = self._trial or _Trial({**self.entries}, {**self.unsaved}, [], [])
        self._trial.tried.extend(tried)
        self._trial.instead.extend(instead)
        for entry in instead:
            self.entries[entry.id] = entry
            for above in entry.path:
                if above in self.entries and self.entries[above].effect == "none":
                    del self.entries[above]

    def keep_trial(self) -> None:
        self.status.has_read_anew |= self._trial is not None
        for entry in self._trial.instead if self._trial else ():
            if self.entries.get(entry.id) is entry:
                self.put(entry)
        self._trial = None

    def undo_trial(self) -> None:
        assert self._trial
        self.entries = self._trial.entries
        self.unsaved = self._trial.unsaved
        for entry in self._trial.tried:
            self.put(msgspec.structs.replace(entry, polled=True))
        self._trial = None

    def digest_arguments(self) -> None:
        for entry, args in self._keyed:
            if not entry.binding:
                entry.arguments = _digest(args) or ""
        self._keyed.clear()

    def forget_errors(self, escaped: BaseException) -> None:
        """Let the next attempt try again the calls that failed, unless an effect already rests on their failure."""
        chain = list(leaves(escaped))
        for error in chain:  # grows while it is read
            if error.__cause__ and error.__cause__ not in chain:
                chain.append(error.__cause__)
        causes = {getattr(error, _ENTRY, None) for error in chain}
        for entry in list(self.entries.values()):
            if entry.error and entry.effect != "once" and (entry.id in causes or not entry.binding):
                self.reopen(entry)
            elif entry.name == TIMER and not entry.binding:  # a time-out starts again with the retry
                self.forget(entry.id)

    def take_back(self, usage: Iterable[Usage]) -> None:
        dropped = {*map(id, usage)}
        self.usage[self.usage_saved :] = [each for each in self.usage[self.usage_saved :] if id(each) not in dropped]

    def undos(self) -> list[Entry]:
        """The last to be registered comes first."""
        return sorted((entry for entry in self.entries.values() if entry.name == UNDO), key=lambda entry: -entry.order)

    def forget_stale_undos(self) -> None:
        """After a conflict, those that no effect has followed rest on old reads. The rerun registers its own."""
        for undo in self.undos():
            above = [self.entries[id] for id in undo.path if id in self.entries]
            if not undo.binding and not any(entry.binding and entry.done for entry in above):
                for entry in (undo, *above):
                    self.reopen(entry)

    def effects(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.effect != "none"]

    def children(self) -> list[tuple[str, str]]:
        return [entry.child for entry in self.entries.values() if entry.child]

    def take_new_children(self) -> list[str]:
        """The sessions of its children, but for those that this has returned before."""
        taken = self._new_children
        self._new_children = []
        return taken

    def tallies(self) -> list[Tally]:
        """How often each tool was called by each other, the size of its results, and what those calls did."""
        found: dict[tuple[str, str], list[int]] = {}
        acted = self.calls_that_acted()
        for entry in self.entries.values():
            if entry.name.endswith(")"):  # now(), wait() and send(...) are the kernel's own
                continue
            if entry.abandoned and entry.effect == "none":
                continue
            caller = ""
            if entry.path[-1] in self.entries:
                caller = self.entries[entry.path[-1]].name
            elif len(entry.path) > 1:
                caller = "(unfinished)"
            count, size, effects, doubts, staged = found.get((entry.name, caller), (0, 0, 0, 0, 0))
            if entry.done and not entry.error:
                size += len(entry.result)
                effects += entry.id in acted
                staged += bool(entry.writes or entry.events or entry.deliveries)
            else:
                doubts += entry.id in acted
            found[entry.name, caller] = [count + 1, size, effects, doubts, staged]
        return [Tally(*pair, *figures) for pair, figures in found.items()]

    def calls_that_acted(self) -> set[str]:
        """The ids of the calls that had an effect or may have, and of those above them."""
        acted: set[str] = set()
        for entry in self.entries.values():
            if entry.effect == "none":
                continue
            if entry.error and not entry.time and entry.error.code != OutcomeUnknown.code:
                continue
            if entry.name.endswith(")") and not entry.child:
                sender = self.entries.get(entry.path[-1])
                if sender and sender.error and sender.error.code == Denied.code:  # a hook had asked for permission
                    continue
            acted.add(entry.id)
            acted.update(entry.path)
        return acted

    def diverged(self, cause: str) -> Diverged:
        return Diverged(cause, [entry.name for entry in self.effects()])
