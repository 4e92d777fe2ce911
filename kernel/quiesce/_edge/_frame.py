"""A frame holds what one call has staged and seen, until it merges into its parent."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from .._storage._state import Reads, Writes, fold, replaces
from .._values import _json
from .._values._event import Event
from .._values._records import Entry, LogEntry, Usage
from .._values._trigger import Trigger


class Frame:
    __slots__ = ("cancel_scope", "children", "counts", "deliveries", "events", "given", "has_effect", "id", "in_once",
                 "in_thread", "log", "name", "note", "parent", "path", "reads", "running", "seen", "usage",
                 "writes")  # fmt: skip

    def __init__(self, id: str, name: str, reads: Reads, parent: "Frame | None" = None) -> None:
        self.id = id
        self.name = name
        self.reads = reads
        self.parent = parent
        self.path: tuple[str, ...] = (*parent.path, parent.id) if parent else ()
        self.given: Any = None  # its arguments, or a send's data
        self.note: bytes = b"null"  # what it had paused with, if it is being entered again
        self.running = False  # its tool has been entered
        self.usage: tuple[Usage, ...] = ()  # what hooks recorded for it before then
        self.in_thread = False
        self.has_effect = False  # it has started one
        self.in_once: bool = parent.in_once if parent else False  # at or below a "once" call that has started
        # The parent's class spares anyio a search for its backend, on every call.
        self.cancel_scope: anyio.CancelScope = type(parent.cancel_scope)() if parent else anyio.CancelScope()
        self.children = 0  # calls and holds in flight
        self.counts: dict[bytes, int] = {}
        self.seen: dict[str, bytes | None] = {}  # what the parent showed of each key and collection
        self.writes: Writes = {}
        self.log: list[LogEntry] = []
        self.events: list[Event] = []
        self.deliveries: list[tuple[Trigger, Event]] = []

    def child(self, name: str, identity: bytes) -> "Frame":
        """The frame of a new call. Its id comes from its parent, name, identity and count among equal siblings."""
        sibling = _sibling(name, identity)
        self.counts[sibling] = count = self.counts.get(sibling, 0) + 1
        return Frame(_json.digest(b"%b %d %b" % (self.id.encode(), count, sibling)), name, self.reads, self)

    def next_id(self, name: str, identity: bytes) -> str:
        """The id that `child` would give."""
        sibling = _sibling(name, identity)
        return _json.digest(b"%b %d %b" % (self.id.encode(), self.counts.get(sibling, 0) + 1, sibling))

    @contextmanager
    def running_in_thread(self) -> Iterator[None]:
        self.in_thread = True
        try:
            yield
        finally:
            self.in_thread = False

    def lineage(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent

    def shadows(self, key: str) -> bool:
        return replaces(self.writes.get(key, ()))

    def view(self, name: str) -> bytes | None:
        """A loaded key as this frame sees it. A collection is viewed as a digest of its keys and values."""
        if name.endswith("/"):
            return _json.digest(_json.dumps(self.listing(name))).encode()
        if self.shadows(name):
            below = None
        elif self.parent:
            below = self.parent.view(name)
        else:
            below = cell.value if (cell := self.reads.cells.get(name)) else None
        return fold(name, below, self.writes.get(name, ()))

    def listing(self, name: str) -> dict[str, bytes]:
        read = self.reads.listings[name]
        staged = (key for frame in self.lineage() for key in frame.writes if read.covers(key))
        keys = sorted({*read.value, *staged}, reverse=read.span.reverse)
        return {key: value for key in keys if (value := self.view(key)) is not None}

    def inserted(self, names: Iterable[str], seen: Container[str]) -> list[str]:
        """The keys that a scan of one of these names found absent, and that now exist."""
        return [key for name in names if name.endswith("/") for key in self.listing(name) if key not in seen]

    def note_read(self, name: str) -> None:
        for frame in self.lineage():
            if frame.shadows(name) or not frame.parent:
                return
            if name not in frame.seen:
                frame.seen[name] = frame.parent.view(name)

    def changed_by_siblings(self) -> list[str]:
        assert self.parent
        return [name for name, value in self.seen.items() if self.parent.view(name) != value]

    def merge(self, writes: Writes, call: "Entry | Frame") -> None:
        for key, staged in writes.items():
            self.writes.setdefault(key, []).extend(staged)
        self.log += call.log
        self.events += call.events
        self.deliveries += call.deliveries

    def drop_staged(self) -> None:
        self.writes, self.log, self.events, self.deliveries = {}, [], [], []


def _sibling(name: str, identity: bytes) -> bytes:
    return b"%b %b" % (name.encode(), identity if len(identity) < 200 else _json.digest(identity).encode())
