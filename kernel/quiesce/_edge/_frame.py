"""A frame holds what the handler, or one call, has staged and seen. A call's frame merges into its parent's."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import msgspec

from .._storage._paging import span_named
from .._storage._state import Writes, fold, replaces
from .._values._errors import Denied
from .._values._event import Event
from .._values._records import Entry, LogEntry, Usage
from .._values._trigger import Trigger
from ._sight import Sight, Values, differing_keys

if TYPE_CHECKING:
    from ._attempt import Attempt
    from ._order import Outcomes


class Unacted(NamedTuple):
    """A read that no effect rests on, for as long as the turn has started no more than these."""

    effects: int
    entry: str
    sight: Sight


class Mark(msgspec.Struct, frozen=True):
    """How far a frame had come."""

    step_counts: dict[bytes, int]
    writes: Writes
    log: int
    events: int
    deliveries: int


_START = Mark({}, {}, 0, 0, 0)


class Frame(msgspec.Struct, eq=False):  # a turn makes many frames, and a struct is quick to make
    id: str
    name: str
    parent: "Frame | None" = None
    path: tuple[str, ...] = ()  # the ids of the frames above it
    cancel_scope: anyio.CancelScope = None  # type: ignore[assignment]  # until `__post_init__`
    given: Any = None  # its arguments, or a send's data
    note: bytes | None = None  # what it had paused with, if it is being entered again
    task: "asyncio.Task[Any] | None" = None  # in which its code began. None before then, and once it has ended.
    attempt: "Attempt | None" = None  # until it has ended
    loop: asyncio.AbstractEventLoop | None = None  # for asyncio to find it takes a system call
    outcomes: "Outcomes | None" = None  # once its code has used a second task, a timer or a callback
    branch: str = ""  # of its parent's code, that made the call
    is_apart: bool = False  # it runs in a task of its own, which its caller awaits
    tool_entered: bool = False
    waited_in_a_hook: bool = False  # before its tool was entered, as for an approval
    has_steps: bool = False  # other than reads and timers
    has_parallel_calls: bool = False  # it has made a call from a second task
    usage: tuple[Usage, ...] = ()  # what hooks recorded for it before its tool was entered
    in_thread: bool = False
    is_rolled_back: bool = False  # its tool has failed, and no try of it, in any attempt, has left an effect
    was_cancelled: bool = False  # and has ended by that
    parks_with_its_calls: bool = False  # whatever its own blocked tasks wait for
    is_read_only: bool = False  # at or below a call that has said `only_read`
    keeps_calls_as: str | None = None  # the label that it has given to `keep_calls`
    tried_to_act: bool = False  # it, or a call below it, though it is read-only
    in_once: bool = False  # at or below a "once" call that has started
    has_effect: bool = False  # it has started one
    has_waited: bool = False  # it, or a call below it, has come to the end of a wait
    children: int = 0  # calls and waits in flight
    step_counts: dict[bytes, int] = {}  # of its calls, waits and ids, by their kind
    observation_counts: dict[bytes, int] = {}  # of its reads and timers
    taken_ids: set[str] = set()  # of those that were not given out by count
    known: dict[str, Sight] = {}  # what it has read since its last wait, which a second read repeats
    last_read: dict[str, Sight] = {}
    unacted: list[Unacted] = []  # its reads since its last wait
    seen: dict[str, Sight] = {}  # what it, or a call below it, has read

    # What it has staged
    writes: Writes = {}
    log: list[LogEntry] = []
    events: list[Event] = []
    deliveries: list[tuple[Trigger, Event]] = []

    def __post_init__(self) -> None:
        parent = self.parent
        if parent is None:
            self.cancel_scope = anyio.CancelScope()
            return
        self.path = (*parent.path, parent.id)
        self.in_once = parent.in_once
        self.is_read_only = parent.is_read_only
        self.attempt = parent.attempt
        self.loop = parent.loop
        # The parent's class spares anyio a search for its backend, on every call.
        self.cancel_scope = type(parent.cancel_scope)()

    def __repr__(self) -> str:
        return f"<frame of {self.name}>"  # a struct's own would show the arguments, which may be secret

    @contextmanager
    def running_in_thread(self) -> Iterator[None]:
        self.in_thread = True
        try:
            yield
        finally:
            self.in_thread = False

    def refuse_to_act(self) -> Denied:
        """For a read-only frame. The calls above it fail too, so that none can catch this and return a wrong result."""
        for frame in self.lineage():
            if frame.parent and frame.parent.is_read_only:
                frame.tried_to_act = True
        return Denied("this call may only read")

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent

    def is_cancelled(self) -> bool:
        return any(frame.cancel_scope.cancel_called for frame in self.lineage())

    def note_wait_ended(self) -> None:
        """Time has passed, so its next read of a key is a new one."""
        self.has_waited = True
        self.unacted = []
        self.known = {}

    # Staging

    def merge(self, writes: Writes, call: "Entry | Frame") -> None:
        for key, staged in writes.items():
            self.writes.setdefault(key, []).extend(staged)
        self.log += call.log
        self.events += call.events
        self.deliveries += call.deliveries

    def drop_staged(self) -> None:
        self.writes = {}
        self.log = []
        self.events = []
        self.deliveries = []

    def start_over(self) -> None:
        self.drop_staged()
        self.known = {}
        self.seen = {}

    def mark(self) -> Mark:
        if not (self.step_counts or self.writes or self.log or self.events or self.deliveries):
            return _START
        writes = {key: [*staged] for key, staged in self.writes.items()}
        return Mark({**self.step_counts}, writes, len(self.log), len(self.events), len(self.deliveries))

    def go_back_to(self, mark: Mark) -> None:
        """Drop what it has staged since. The steps that it makes again get the same ids."""
        if self.outcomes:
            self.outcomes.close()
            self.outcomes = None
        self.taken_ids = set()
        self.step_counts = {**mark.step_counts}
        self.writes = {key: [*staged] for key, staged in mark.writes.items()}
        del self.log[mark.log :]
        del self.events[mark.events :]
        del self.deliveries[mark.deliveries :]

    # Reading

    def shadows(self, key: str) -> bool:
        """Whether it has put or deleted a key, so that the value below no longer matters."""
        return replaces(self.writes.get(key, ()))

    def is_shadowed(self, key: str) -> bool:
        return any(frame.shadows(key) for frame in self.lineage())

    def with_own_writes(self, sight: Sight) -> Values:
        if not self.writes:
            return sight.shown
        written = (
            [key for key in self.writes if sight.covers(key)] if sight.is_span else self.writes.keys() & [sight.name]
        )
        if not written:
            return sight.shown
        values: dict[str, bytes | None] = dict(sight.shown)
        for key in written:
            below = None if self.shadows(key) else values.get(key)
            values[key] = fold(key, below, self.writes[key])
        keys = sorted(values, reverse=sight.is_span and span_named(sight.name).reverse)
        return {key: value for key in keys if (value := values[key]) is not None}

    def sight(self, name: str, stored: Values, last: str | None) -> Sight:
        """What the frames above show it now, if the ledger holds `stored`."""
        if self.parent is None:
            return Sight(name, stored, last, stored)
        return self.parent.sight_below(name, stored, last)

    def sight_below(self, name: str, stored: Values, last: str | None) -> Sight:
        """What it shows its calls now, if the ledger holds `stored`."""
        return Sight(name, stored, last, self.with_own_writes(self.sight(name, stored, last)))

    def note_read_below(self, sight: Sight) -> None:
        """A call that it made has read something, so its own outcome rests on that too."""
        for frame in self.lineage():
            if frame.parent is None or frame.shadows(sight.name):
                return
            if sight.name not in frame.seen:
                frame.seen[sight.name] = frame.sight(sight.name, sight.stored, sight.last)

    def changed_by_siblings(self) -> list[str]:
        """The keys, and the spans that hold them, which the frames above no longer show as it saw them."""
        changed: list[str] = []
        for name, before in self.seen.items():
            now = self.sight(name, before.stored, before.last)
            if now.shown != before.shown:
                changed += {*differing_keys(before.shown, now.shown), name}
        return sorted(changed)
