"""One run of a handler: what it is a run of, and the flushes that come before its effects and waits."""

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
from .._values._traceparent import passed_on
from ._broadcast import Broadcast
from ._claims import Claims
from ._flight import Flight
from ._frame import Frame
from ._order import Outcomes
from ._replay import Replay
from ._step import Step
from ._timers import Action, Timer, TimerKind, store_deadlines

_SIBLINGS_CATCH_UP = 0.02
_KEYS_NOTED = 16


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
        self.root = Frame(delivery.id, delivery.handler, loop=self.runtime.loop)
        self.flight = Flight(self.root)
        self.replay = Replay(journal, self.reads, self.flight)
        self.claims = Claims(journal, self.reads, self.replay)
        self.broadcast = Broadcast(self.runtime, session.name)
        self.has_slept = False
        self.slept_again = 0.0  # in seconds, of the `asyncio.sleep`s that the journal holds
        self.log_stored = 0  # how much of the log its last park stored

    # The life of a step

    def outcomes_of(self, frame: Frame) -> Outcomes:
        if frame.outcomes is None:
            frame.outcomes = Outcomes(frame, self.flight, self.replay)
        return frame.outcomes

    def new_timer(self, frame: Frame, when: float, action: Action, kind: TimerKind) -> Timer:
        return Timer(self, frame, when, action, kind)

    def rename(self, step: Step, id: str) -> None:
        if step.outcomes:
            step.outcomes.rename(step, id)
        step.id = id
        step.parent.taken_ids.add(id)

    async def begin(self, step: Step, frame: Frame, given: object, tool: Tool | None = None) -> None:
        """Passed by each call, send and wait that the journal cannot answer, with its arguments, subject or key."""
        if step.outcomes:
            step.at_work = frame
            if step.is_given_up:
                frame.cancel_scope.cancel()
            await step.outcomes.until_it_may_begin(step)
            await anyio.lowlevel.checkpoint_if_cancelled()
            await self.flight.admit(frame)
        await self.go_live(frame, given, tool)

    async def go_live(self, frame: Frame, given: object, tool: Tool | None = None) -> None:
        """An attempt that may not go past its journal stops here."""
        if self.cancelled:
            await self.stop_when_quiet(frame, Cancelled())

    async def take_turn(self, step: Step, came_about: float | None = None) -> None:
        """Return when the step's outcome is the next that its caller's frame is to see."""
        step.at_work = None
        if step.outcomes:
            if came_about is not None:
                came_about += self.runtime.loop.time() - self.runtime.clock()
            await step.outcomes.until_its_turn(step, came_about)
        recorded = self.journal.entries.get(step.id)
        if recorded and recorded.binding and recorded.order and not recorded.abandoned:
            step.order = recorded.order
            step.before = recorded.before
        else:
            step.order = self.journal.next_order()

    def pass_turn(self, step: Step) -> None:
        step.order = 0
        if step.outcomes:
            step.outcomes.pass_turn(step)

    def note_ended(self, frame: Frame) -> None:
        if not self.flight.stop:  # a frame that is stopped will be entered again
            self.replay.drop_observed(frame)
            self.claims.drop(frame)

    def note_wait_ended(self, frame: Frame) -> None:
        """Time has passed, so what the frame reads from now on is new."""
        self.reads.forget_bound()
        frame.note_wait_ended()

    def note_awake(self) -> None:
        self.journal.status.clear_waits()

    def note_held(self) -> None:
        """A hold binds nothing. So a turn that reads a busy key would repeat its calls after each, and never end."""
        status = self.journal.status
        read = self.reads.digests(_KEYS_NOTED)
        if any(read.get(name, digest) != digest for name, digest in status.read_when_held.items()):
            status.lost_while_held = True
        status.read_when_held = read

    async def stop_when_quiet(self, frame: Frame, reason: Exception) -> None:
        await self.flight.until(frame, lambda: False, _SIBLINGS_CATCH_UP)
        await self.flight.abandon(frame, reason)

    def chained(self, event: Event, id: str) -> Event:
        """Give an event that the turn publishes its place in the chain."""
        cause = self.delivery.event
        depth = 0 if self.has_slept else cause.depth + 1  # `max_depth` is for loops that never rest
        headers = passed_on(cause.headers, self.delivery.id) if cause.headers else {}
        return Event(event.subject, event.data, id, self.runtime.clock(), cause.id, depth, self.scope, headers)

    # Flushes

    async def start_effect(self, frame: Frame, entry: Entry, batch: Batch | None = None) -> None:
        """Check the turn's reads, and store the journal with the entry, which makes both binding."""
        if frame.is_read_only:
            raise frame.refuse_to_act()
        if self.replay.missing_effects and self._is_new(frame, entry):
            await self.flight.until(frame, self.replay.has_caught_up)
        await self.flight.admit(frame)
        await anyio.lowlevel.checkpoint_if_cancelled()  # the flush is shielded, so this is a deadline's last chance
        frame.has_effect = True
        await self.flight.from_ledger(frame, self._flush_effect(frame, entry, batch or Batch()))

    def _is_new(self, frame: Frame, entry: Entry) -> bool:
        return not frame.in_once and entry.id not in self.journal.entries

    async def _flush_effect(self, frame: Frame, entry: Entry, extra: Batch) -> None:
        async def flush(guards: Batch) -> None:
            batch = msgspec.structs.replace(extra, expect_keys=guards.expect_keys, appends=[*extra.appends])
            await self.flush_binding(batch, entry)

        if self._is_new(frame, entry):
            if self.replay.missing_effects and not self.replay.has_caught_up():
                self.replay.check_effects(entry, frame.given)
            await self.claims.check_unacted(frame)
        self.replay.replace_undos()
        store_deadlines(frame, binding=False)
        self.note_awake()
        self.flight.effect_unsaved(frame)
        try:
            async with self.session.lock:
                if frame.in_once:  # too late to run again: the edge checks the reads
                    await flush(Batch())
                else:
                    staked = await self.claims.check_latest(frame.lineage())
                    await commit_state(self.runtime, flush, self.reads, {}, replaced=staked, place=self.session.place)
            self.replay.effects += entry.effect != "none"
            if entry.effect == "once":
                frame.in_once = True
                self.flight.effect_unsaved(frame)  # until its result is stored
        finally:
            self.flight.effect_saved(frame)

    async def flush_binding(self, batch: Batch, *started: Entry) -> None:
        """Store the journal. From then on a rerun sees again all that this attempt has seen."""
        unbound = self.replay.unbound()
        checked = self.reads.guarded()
        await self.session.flush(self.journal, batch, [*unbound.entries, *started])
        self.replay.note_bound(unbound)
        self.reads.bind(checked)

    async def save(self, *, durable: bool = True) -> None:
        async with self.session.lock:
            await self.session.flush(self.journal, Batch(durable=durable))
