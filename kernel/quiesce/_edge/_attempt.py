"""One run of a handler: it knows which calls are in flight, and so when the turn is quiescent."""

import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import anyio
import anyio.lowlevel
import msgspec

from .._mounts._mount import Generation
from .._storage._journal import Journal
from .._storage._ledger import Batch
from .._storage._runtime import Signal
from .._storage._session import Fenced, Session
from .._storage._state import Reads, commit_state, replaces
from .._values._errors import Conflict, Diverged, LedgerError, QuiesceError
from .._values._records import Delivery, Entry
from .._values._trace import Trace, TracedCall
from ._frame import Frame

T = TypeVar("T")

# The kernel sees calls, not the code between them. So "nothing else will happen" means "nothing has, for this long".
_BEFORE_PARKING = 0.02
_BEFORE_DIVERGING = 1.0


class Parked(Exception):
    """Every call has finished or is waiting."""


class Cancelled(Exception):
    """Someone cancelled the turn."""


class Interrupted(Exception):
    """The worker cannot go on. The turn is not at fault, and resumes from its journal."""


class Attempt:
    def __init__(self, session: Session, delivery: Delivery, journal: Journal, generation: Generation) -> None:
        self.runtime = session.runtime
        self.thread = threading.get_ident()
        self.session = session
        self.delivery = delivery
        self.journal = journal
        self.generation = generation
        self.scope = session.head.scope if session.head.turns else delivery.scope
        self.reads = Reads(self.runtime.ledger)
        self.root = Frame(delivery.id, delivery.handler, self.reads)
        self.stop: Exception | None = None  # why the handler is being stopped
        self.ended = False
        self.replay_only = False  # a cancelled turn reruns only to rebuild its log
        self.acknowledged = False
        self.unmatched = {id: entry for id, entry in journal.entries.items() if entry.binding or entry.effect != "none"}
        self.in_order = True  # False once a call has waited in vain for one that came before it
        self.tentative: list[Entry] = []  # used by this attempt; they bind with its next effect
        self.stale: set[str] = set()  # keys that have changed since a binding call read them
        self.waits: dict[Frame, tuple[str, float | None]] = {}
        self.calls = 0
        self.traced: dict[str, TracedCall] | None = {} if generation._hooks.after_attempt else None
        self.changed = Signal()
        self.live: dict[Frame, None] = {self.root: None}  # the frames in flight
        self._busy = 0
        self._holds = 0
        self._unsaved_effects = 0

    # Stopping

    def halt(self, reason: Exception, *, now: bool = False) -> None:
        """Stop the handler: at once, or else as soon as that would leave no effect's outcome unknown."""
        if self.stop is None or (now and not isinstance(self.stop, (Fenced, Cancelled))):
            self.stop = reason
        if now or not self._unsaved_effects:
            for frame in self.live:
                frame.scope.cancel()

    async def abandon(self, frame: Frame, reason: Exception) -> NoReturn:
        self.halt(reason, now=frame.in_once or isinstance(reason, Fenced))
        with self.running(frame.child("", b"")):
            self.halt(reason)  # now that this frame is live, it reaches tasks that no task group owns
            await anyio.sleep_forever()
        raise AssertionError("only a cancel ends that sleep")

    def check_open(self, frame: Frame) -> None:
        if self.ended or frame not in self.live:
            raise QuiesceError("this turn has ended: use a Turn only until its handler, tool or hook returns")

    async def admit(self, frame: Frame) -> None:
        """Let a frame start something new, unless the attempt is over."""
        self.check_open(frame)
        if self.stop and not frame.in_once:
            await self.abandon(frame, self.stop)

    # Calls in flight

    def running(self, frame: Frame) -> "_Running":
        return _Running(self, frame)

    @contextmanager
    def unsaved_effect(self) -> Iterator[None]:
        self._unsaved_effects += 1
        try:
            yield
        finally:
            self._unsaved_effects -= 1
            if self.stop:
                self.halt(self.stop)

    async def settle(self, frame: Frame, *, failed: bool) -> None:
        """Wait for calls that a frame left running, as `asyncio.gather` does after an error."""
        for other in self.live if failed else ():
            if frame.id in other.path and not any(f.in_once for f in self.live if other in f.lineage()):
                other.scope.cancel()
        while frame.children:
            await self.changed.next.wait()

    async def from_ledger(self, frame: Frame, operation: Awaitable[T]) -> T:
        """Await the ledger. Its failures stop the attempt, and never look like the handler's own."""
        self._busy += 1
        try:
            return await operation
        except (Conflict, Fenced, Diverged) as error:
            reason: Exception = error
        except LedgerError as error:
            reason = Interrupted(str(error))
        finally:
            self._busy -= 1
            self.changed.fire()
        await self.abandon(frame, reason)

    async def read(self, frame: Frame, name: str, *, checked: bool = True) -> None:
        self.check_open(frame)
        if not any(above.shadows(name) for above in frame.lineage()):
            await self.from_ledger(frame, self.reads.load(name, checked))
        frame.note_read(name)

    def _quiet(self) -> bool:
        return not self._busy and all(frame.children for frame in self.live)

    async def hold(self, frame: Frame, ready: Callable[[], bool]) -> bool:
        """Wait for the rest of the turn to make something true. False if it falls quiet first."""
        if ready():
            return True
        self._holds += 1
        try:
            return await self._until(frame, ready, lambda: _BEFORE_DIVERGING if self._quiet() else math.inf)
        finally:
            self._holds -= 1
            self.changed.fire()

    async def park(self, frame: Frame) -> NoReturn:
        await self._until(frame, bool, lambda: _BEFORE_PARKING if self._quiet() and not self._holds else math.inf)
        await self.abandon(frame, Parked())

    async def _until(self, frame: Frame, ready: Callable[[], bool], patience: Callable[[], float]) -> bool:
        frame.children += 1
        self.changed.fire()
        try:
            while not ready():
                if not await self.changed.next.wait(patience()):
                    return False
            return True
        finally:
            frame.children -= 1

    def trace(self, began: float) -> Trace:
        delivery, root = self.delivery, self.root
        return Trace(
            self.session.name, delivery.id, self.session.head.turns + 1, self.scope, began, self.runtime.clock(),
            delivery.options, delivery.context, list((self.traced or {}).values()), list(self.journal.entries.values()),
            {key: cell.value.decode() if cell.value else None for key, cell in self.reads.cells.items()},
            list(self.reads.listings), root.writes, root.events,
        )  # fmt: skip

    # The journal

    def record(self, entry: Entry) -> None:
        self.journal.put(entry)
        if entry.binding:
            self.reads.bind()
        else:
            self.tentative.append(entry)

    def unmatched_effects(self) -> list[Entry]:
        return [] if self.acknowledged else [entry for entry in self.unmatched.values() if entry.effect != "none"]

    def check_journal(self, frame: Frame) -> set[str]:
        """Raise unless the turn still follows its journal. Returns the keys that it has replaced."""
        replaced = {key for above in frame.lineage() for key, writes in above.writes.items() if replaces(writes)}
        if changed := sorted(self.stale & replaced):
            raise self.journal.diverged(f'"{changed[0]}" has changed since this turn read it, and the turn writes it')
        return replaced

    def check_matched(self) -> None:
        if missing := self.unmatched_effects():
            raise self.journal.diverged(f'this run of the turn did not repeat its earlier call to "{missing[0].name}"')

    async def start_effect(self, frame: Frame, entry: Entry, batch: Batch | None = None) -> None:
        """Check the turn's reads, and store the journal with the entry, which makes both binding."""
        if self.replay_only:
            await self.park(frame)
        if not frame.in_once and entry.id not in self.journal.entries:
            await self.hold(frame, lambda: not self.unmatched_effects())
        await self.admit(frame)
        await anyio.lowlevel.checkpoint_if_cancelled()  # the flush is shielded, so this is a deadline's last chance
        await self.from_ledger(frame, self._flush_effect(frame, entry, batch or Batch()))

    async def _flush_effect(self, frame: Frame, entry: Entry, extra: Batch) -> None:
        async def flush(guards: Batch) -> None:
            batch = msgspec.structs.replace(extra, expect_keys=guards.expect_keys, appends=[*extra.appends])
            bound = len(self.tentative)
            await self.session.flush(self.journal, batch, [*self.tentative, entry])
            del self.tentative[:bound]

        if not frame.in_once and entry.id not in self.journal.entries:
            self.check_matched()
        with self.unsaved_effect():
            async with self.session.lock:
                if frame.in_once:  # too late to run again: the edge checks the reads
                    await flush(Batch())
                else:
                    await commit_state(self.runtime, flush, self.reads, {}, replaced=self.check_journal(frame))
            self.reads.bind()
            if entry.effect == "once":
                frame.in_once = True
                self._unsaved_effects += 1  # until end_effect

    def end_effect(self) -> None:
        with self.unsaved_effect():
            self._unsaved_effects -= 1

    async def save(self) -> None:
        async with self.session.lock:
            await self.session.flush(self.journal, Batch())


class _Running:
    """The time for which a call is in flight."""

    __slots__ = ("_attempt", "_frame")

    def __init__(self, attempt: Attempt, frame: Frame) -> None:
        self._attempt, self._frame = attempt, frame

    def __enter__(self) -> None:
        attempt, frame = self._attempt, self._frame
        assert frame.parent
        frame.scope.__enter__()
        frame.parent.children += 1
        attempt.live[frame] = None
        attempt.changed.fire()

    def __exit__(self, *error: Any) -> None:
        attempt, frame = self._attempt, self._frame
        assert frame.parent
        frame.parent.children -= 1
        del attempt.live[frame]
        attempt.changed.fire()
        if frame.scope.__exit__(*error):
            raise anyio.get_cancelled_exc_class()  # the caller is a loose task, which no outer scope reaches
