"""Runs the turns of one leased session: attempt after attempt, until each ends, waits or must be left."""

import traceback
from collections.abc import Callable
from typing import Any

import anyio
import anyio.lowlevel
import msgspec

from .._edge import _commit
from .._edge._attempt import Attempt, Cancelled, Interrupted, Parked
from .._edge._turn import Turn
from .._loader._host import Host
from .._mounts._tool import Handler
from .._storage._inbox import is_cancelled, still_waiting
from .._storage._journal import Journal
from .._storage._ledger import Batch, Lease, Wake
from .._storage._runtime import Runtime, logger
from .._storage._session import Fenced, Session
from .._values import _json
from .._values._errors import (
    Conflict,
    Diverged,
    InvalidInput,
    Permanent,
    QuiesceError,
    leaves,
    locate,
    plugin_frames,
    worth_retrying,
)
from .._values._fault import own_fault
from .._values._records import LIVE, NULL, Delivery, TurnRecord
from .._values._updates import Started

# After a slice, a session with more to do goes to the back of the queue. It is short while every slot is busy.
_SLICE = 1.0
_SHORT_SLICE = 0.1
_TURNS_A_SHORT_SLICE = 32
_REPLAY_DEADLINE = 2.0
_MAX_TAKEOVERS = 20  # a turn that keeps killing its worker must not do so for ever
_MAX_BACKOFF = 60.0


class _Leave(Exception):
    def __init__(self, wake: Wake | None) -> None:
        self.wake = wake


class Runner:
    def __init__(self, runtime: Runtime, host: Host, lease: Lease) -> None:
        self.runtime = runtime
        self.host = host
        self.lease = lease
        self.session = Session(runtime, lease.session)
        self.attempt: Attempt | None = None
        self.draining = False
        self.progressed = False
        self.children: list[str] = []

    def halt(self, reason: Exception) -> None:
        if self.attempt:
            self.attempt.halt(reason, now=True)

    async def check_cancel(self) -> None:
        attempt = self.attempt
        if attempt and not attempt.replay_only and await is_cancelled(self.runtime.ledger, attempt.delivery.id):
            attempt.halt(Cancelled(), now=True)

    async def run(self, crowded: Callable[[], bool]) -> Wake | None:
        """Handle what is in the inbox, and say when the session next needs a worker."""
        await self.session.load()
        taken_over, began, turns, slice_over = self.lease.taken_over, self.runtime.loop.time(), 0, False
        while delivery := await self.session.next_delivery():
            if self.draining or slice_over:
                return Wake(delivery.handler)
            journal = await self.session.journal(delivery)
            try:
                await self._run_turn(delivery, journal, taken_over)
            except _Leave as leave:
                return leave.wake
            finally:
                self.attempt = None
                self.children += [session for session, _ in journal.children()]
            taken_over, turns, held = False, turns + 1, self.runtime.loop.time() - began
            slice_over = held > _SLICE or (crowded() and (held > _SHORT_SLICE or turns >= _TURNS_A_SHORT_SLICE))
        return None

    async def _run_turn(self, delivery: Delivery, journal: Journal, taken_over: bool) -> None:
        conflicts = 0
        while True:
            cancelled = await is_cancelled(self.runtime.ledger, delivery.id)
            if not cancelled:
                await self._leave_unless_ready(delivery, journal)
            attempt = self.attempt = Attempt(self.session, delivery, journal, self.host.generation)
            self.progressed = True
            with self.host.pin(attempt):
                if taken_over:
                    journal.status.takeovers += 1
                    journal.status.attempts += not self.session.latest  # the lost attempt left no record
                    await attempt.save()  # moves the fence
                    taken_over = False
                began = self.runtime.clock()
                outcome = await self._run_handler(attempt, cancelled)
                if attempt.traced is not None and not isinstance(outcome, Fenced):
                    await attempt.generation._hooks.run_after_attempt(attempt.trace(began))
                if record := await self._end(attempt, outcome):
                    await self._announce(attempt, record)
                    return
            conflicts += 1
            await anyio.sleep(self.runtime.random.uniform(0, min(0.002 * 2 ** min(conflicts, 10), 1)))

    async def _leave_unless_ready(self, delivery: Delivery, journal: Journal) -> None:
        status, now = journal.status, self.runtime.clock()
        delay = None if status.resume_at is None else status.resume_at - now
        if status.waiting:
            if await still_waiting(self.runtime.ledger, status, now):
                raise _Leave(None if delay is None else Wake(delivery.handler, delay, idle=True))
        elif delay is not None and delay > 0:
            raise _Leave(Wake(delivery.handler, delay))
        if delivery.handler not in self.host.generation.handlers:
            logger.warning('session "%s" waits for a worker with the handler "%s"', self.session.name, delivery.handler)
            raise _Leave(Wake(delivery.handler))
        if self.draining:
            await self._leave_now(delivery, journal)
        status.waiting, status.resume_at = [], None

    async def _leave_now(self, delivery: Delivery, journal: Journal, delay: float = 0.0) -> None:
        if journal.status.attempts:
            await self.session.flush(journal, Batch())
        raise _Leave(Wake(delivery.handler, delay))

    async def _run_handler(self, attempt: Attempt, cancelled: bool) -> msgspec.Raw | BaseException:
        """Returns the handler's result once no call is in flight, or else why there is none."""
        handler = attempt.generation.handlers.get(attempt.delivery.handler)
        if handler is None or (cancelled and not attempt.journal.entries):
            return Cancelled() if cancelled else Interrupted("its handler was unloaded")
        attempt.replay_only = cancelled
        attempt.journal.status.attempts += 1
        started = Started(attempt.delivery.id, attempt.journal.status.attempts)
        self.runtime.bus.publish(LIVE + self.session.name, _json.dumps(started))
        deadline = _REPLAY_DEADLINE if cancelled else handler.deadline or self.runtime.settings.deadline
        outcome: msgspec.Raw | BaseException = QuiesceError(f"the turn passed its deadline of {deadline:g} s")
        attempt.root.scope.deadline = self.runtime.loop.time() + deadline
        try:
            with attempt.root.scope:
                try:
                    outcome = await self._through_hooks(attempt, handler)
                except BaseException as raised:
                    error = own_fault(raised)
                    await attempt.settle(attempt.root, failed=True)
                    outcome = error
        except anyio.get_cancelled_exc_class():
            await anyio.lowlevel.checkpoint_if_cancelled()  # passes only if the plugin cancelled its own task
            outcome = QuiesceError("the handler cancelled its own task")
        finally:
            stop = attempt.stop
            if in_flight := len(attempt.live) > 1:  # calls in loose tasks
                attempt.halt(stop or Interrupted(), now=True)
        if in_flight:
            with anyio.move_on_after(_REPLAY_DEADLINE):
                await attempt.settle(attempt.root, failed=False)
        attempt.ended = True
        return Cancelled() if cancelled and not isinstance(stop, Fenced) else stop or outcome

    async def _through_hooks(self, attempt: Attempt, handler: Handler) -> msgspec.Raw:
        delivery, hooks, limit = attempt.delivery, attempt.generation._hooks, self.runtime.settings.max_depth
        if delivery.event.depth > limit:
            raise Permanent(f"the chain of events that led here is longer than max_depth ({limit})")
        if delivery.scope not in (None, attempt.scope):
            raise Permanent(f'session "{self.session.name}" does not belong to the scope "{delivery.scope}"')
        if attempt.journal.status.takeovers > _MAX_TAKEOVERS:
            raise Permanent(f"{_MAX_TAKEOVERS} workers died or stalled while running this turn")
        turn = Turn(attempt, attempt.root, delivery.context)
        # Each attempt gets its own copy, so a handler that changes the data does not change the next one's.
        event = _json.decode(_json.dumps(delivery.event), type(delivery.event))
        if hooks.before_turn:
            event = await hooks.run_before_turn(turn, event)
        result: Any = await handler.run(turn, event)
        await attempt.settle(attempt.root, failed=False)
        if hooks.after_turn:
            result = await hooks.run_after_turn(turn, event, _json.decode(_json.encode(result, "the turn's result")))
            await attempt.settle(attempt.root, failed=False)
        return NULL if result is None else msgspec.Raw(_json.encode(result, "the turn's result"))

    async def _end(self, attempt: Attempt, outcome: msgspec.Raw | BaseException) -> TurnRecord | None:
        """Returns the ended turn, or None if it should run again."""
        journal, delivery = attempt.journal, attempt.delivery
        try:
            if isinstance(outcome, msgspec.Raw):
                return await _commit.commit(attempt, outcome)
            journal.digest_arguments()
            if isinstance(outcome, Parked):
                await _commit.park(attempt)
                return None
            if not isinstance(outcome, (Fenced, Cancelled, Interrupted, Conflict)):
                await attempt.reads.refresh(())  # an error that came of stale reads is only a conflict
        except (Cancelled, Conflict, Diverged, InvalidInput) as error:
            journal.status.waiting, journal.status.resume_at, outcome = [], None, error
            journal.digest_arguments()
        if isinstance(outcome, Fenced):
            raise outcome
        if isinstance(outcome, Interrupted):
            logger.info('session "%s" was interrupted, and will resume: %s', self.session.name, outcome)
            await self._leave_now(delivery, journal, 0 if self.draining else self.runtime.settings.backoff)
        if isinstance(outcome, Conflict):
            self.runtime.conflicts += 1
            return None
        if isinstance(outcome, Diverged) and journal.divergence is None:
            journal.divergence = outcome  # the handler gets one run in which to acknowledge it
            return None
        if not isinstance(outcome, Cancelled) and await self._back_off(attempt, outcome):
            return None
        try:
            return await _commit.fail(attempt, outcome)
        except Cancelled as late:
            return await _commit.fail(attempt, late)

    async def _back_off(self, attempt: Attempt, error: BaseException) -> bool:
        """Count a failure. If the turn has retries left, store when the next is due."""
        settings, status = self.runtime.settings, attempt.journal.status
        handler = attempt.generation.handlers[attempt.delivery.handler]
        attempt.journal.forget_errors(error)
        status.failures += 1
        again = worth_retrying(error) and status.failures <= (
            settings.retries if handler.retries is None else handler.retries
        )
        if again:
            delay = min(settings.backoff * 2 ** min(status.failures - 1, 20), _MAX_BACKOFF)
            status.resume_at = self.runtime.clock() + delay * self.runtime.random.uniform(0.75, 1.25)
            await attempt.save()
        fate = "will be retried" if again else f"is now dead letter {attempt.delivery.id}"
        logger.warning(
            'a turn of session "%s" failed and %s: %s%s', self.session.name, fate, locate(error), _frames(error, again)
        )
        return again

    async def _announce(self, attempt: Attempt, record: TurnRecord) -> None:
        self.attempt = None
        if (hooks := attempt.generation._hooks).after_edge:
            stored = msgspec.structs.replace(record, position=self.session.version)
            await hooks.run_after_edge(self.session.name, stored)


def _frames(error: BaseException, again: bool) -> str:
    """A plugin's own bug shows the plugin's frames, once."""
    cause: BaseException | None = next(leaves(error))
    while isinstance(cause, QuiesceError):
        cause = cause.__cause__
    return "" if again or cause is None else "\n" + "".join(traceback.format_list(plugin_frames(cause))).rstrip()
