"""One run of a handler: what it is a run of, and the flush that comes before each of its effects."""

import math

import anyio.lowlevel
import msgspec

from .._mounts._tool import Tool
from .._storage._journal import Journal
from .._storage._ledger import Batch
from .._storage._session import Session
from .._storage._state import Reads, commit_state
from .._values._errors import Cancelled
from .._values._event import Event
from .._values._records import Delivery, Entry
from ._flight import Flight
from ._frame import Frame
from ._replay import SIBLINGS_CATCH_UP, Replay
from ._tape import Tape


class Attempt:
    """One that is `cancelled` runs only to rebuild its log, so it goes no further than its journal."""

    def __init__(self, session: Session, delivery: Delivery, journal: Journal, *, cancelled: bool = False) -> None:
        self.runtime = session.runtime
        self.session = session
        self.delivery = delivery
        self.journal = journal
        self.cancelled = cancelled
        self.is_live = not cancelled  # it may go past its journal
        self.unreturned = 0  # effects that have ended, and whose callers have not been told
        self.scope = session.head.scope_for(delivery.scope)
        self.reads = Reads(self.runtime.ledger, session.take_written())
        self.root = Frame(delivery.id, delivery.handler, self.reads)
        self.flight = Flight(self.root)
        self.replay = Replay(journal, self.reads, self.flight)
        self.tape = Tape(self.runtime, session.name)

    async def go_live(self, frame: Frame, given: object, tool: Tool | None = None) -> None:
        """Passed by each call, send and wait that the journal cannot answer, with its arguments, subject or key."""
        if self.cancelled:
            await self.stop_when_quiet(frame, Cancelled())

    async def stop_when_quiet(self, frame: Frame, reason: Exception) -> None:
        with self.flight.idle(frame):
            while await self.flight.changed.next.wait(SIBLINGS_CATCH_UP if self.flight.may_park() else math.inf):
                pass
        await self.flight.abandon(frame, reason)

    def chained(self, event: Event, id: str) -> Event:
        """Give an event that the turn publishes its place in the chain."""
        cause = self.delivery.event
        return Event(event.subject, event.data, id, self.runtime.clock(), cause.id, cause.depth + 1, self.scope)

    async def start_effect(self, frame: Frame, entry: Entry, batch: Batch | None = None) -> None:
        """Check the turn's reads, and store the journal with the entry, which makes both binding."""
        if self._is_new(frame, entry):
            await self.flight.hold(frame, lambda: not self.replay.missing_effects())
        await self.flight.admit(frame)
        await anyio.lowlevel.checkpoint_if_cancelled()  # the flush is shielded, so this is a deadline's last chance
        frame.has_effect = True
        await self.flight.from_ledger(frame, self._flush_effect(frame, entry, batch or Batch()))

    def _is_new(self, frame: Frame, entry: Entry) -> bool:
        return not frame.in_once and entry.id not in self.journal.entries

    async def _flush_effect(self, frame: Frame, entry: Entry, extra: Batch) -> None:
        async def flush(guards: Batch) -> None:
            batch = msgspec.structs.replace(extra, expect_keys=guards.expect_keys, appends=[*extra.appends])
            tentative = [*self.replay.tentative]
            await self.session.flush(self.journal, batch, [*tentative, entry])
            self.replay.stored(len(tentative))

        if self._is_new(frame, entry):
            self.replay.check_effects(entry, frame.given)
        self.replay.replace_undos()
        self.flight.effect_unsaved()
        try:
            async with self.session.lock:
                if frame.in_once:  # too late to run again: the edge checks the reads
                    await flush(Batch())
                else:
                    replaced = self.replay.check_writes(frame)
                    await commit_state(self.runtime, flush, self.reads, {}, replaced=replaced, place=self.session.place)
            self.reads.bind()
            if entry.effect == "once":
                frame.in_once = True
                self.flight.effect_unsaved()  # until its result is stored
        finally:
            self.flight.effect_saved()

    async def save(self) -> None:
        async with self.session.lock:
            await self.session.flush(self.journal, Batch())
