"""Runs the turns of one leased session: attempt after attempt, until each ends, waits or must be left."""

import traceback
from collections.abc import Callable, Mapping

import anyio
import anyio.lowlevel
import msgspec

from .._edge import _commit, _undoing
from .._edge._attempt import Attempt
from .._edge._call import Calls
from .._loader._host import Host
from .._mounts._hooks import Hooks
from .._mounts._mount import Generation
from .._mounts._tool import Handler
from .._storage._inbox import foreign, is_cancelled, still_waiting
from .._storage._journal import Journal
from .._storage._ledger import Batch, Lease, Wake
from .._storage._runtime import Runtime, logger
from .._storage._session import Session
from .._storage._waking import task_owner
from .._values import _errors
from .._values._decoding import UNREADABLE, Unreadable
from .._values._errors import Cancelled, Conflict, Diverged, Fenced, Interrupted, Parked, Permanent, QuiesceError
from .._values._fault import own_fault
from .._values._records import ENDING, Delivery, TurnRecord

# After a slice, a session with more to do goes to the back of the queue. It is short while every slot is busy.
_SLICE = 1.0
_SHORT_SLICE = 0.1
_TURNS_A_SHORT_SLICE = 32
_REPLAY_DEADLINE = 2.0
_MAX_TAKEOVERS = 20  # a turn that keeps killing its worker must not do so for ever
_MAX_BACKOFF = 60.0
_ERRORS_KEPT = 5


class _Leave(Exception):
    def __init__(self, wake: Wake | None) -> None:
        self.wake = wake


class Runner:
    def __init__(self, runtime: Runtime, host: Host, lease: Lease, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed
        self.lease_length = runtime.settings.lease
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
            self.attempt.flight.halt(reason, now=True)

    async def check_cancel(self) -> None:
        attempt = self.attempt
        if attempt and not attempt.cancelled and await is_cancelled(self.runtime.ledger, attempt.delivery.id):
            attempt.flight.halt(Cancelled(), now=True)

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
                self.attempt, self.lease_length = None, self.runtime.settings.lease
                self.session.place.leave()
                self.children += [session for session, _ in journal.children()]
            if not turns and self.session.had_only_one:  # whatever has come since has a wake of its own
                break
            taken_over, turns, held = False, turns + 1, self.runtime.loop.time() - began
            slice_over = held > _SLICE or (crowded() and (held > _SHORT_SLICE or turns >= _TURNS_A_SHORT_SLICE))
        return None

    async def _run_turn(self, delivery: Delivery, journal: Journal, taken_over: bool) -> None:
        if isinstance(delivery.event, Unreadable):
            return await self._refuse(delivery, journal, UNREADABLE)
        if delivery.scope not in (None, self.session.head.scope_for(delivery.scope)):
            return await self._refuse(delivery, journal, foreign(self.session.name, delivery.scope))
        if taken_over and any(wait.held for wait in journal.status.waits):  # the lost attempt may have used its key up
            journal.status.waiting, journal.status.waits, journal.status.resume_at = [], [], None
        while ENDING not in journal.entries:
            cancelled = await self.session.is_cancelled(delivery.id)
            if not cancelled:
                await self._leave_unless_ready(delivery, journal)
            attempt = self.attempt = Attempt(self.session, delivery, journal, cancelled=cancelled)
            table, self.progressed = self.host.table, True
            calls = Calls(attempt, table.generation, table.hooks, traced=bool(table.hooks.after_attempt))
            with self.host.pin(attempt.flight):
                if taken_over:
                    await self._take_over(attempt)
                    taken_over = False
                began = self.runtime.clock()
                outcome = await self._run_handler(calls)
                if table.hooks.after_attempt and not isinstance(outcome, Fenced):
                    await table.hooks.run_after_attempt(calls.trace(began))
                if record := await self._end(calls, outcome):
                    return await self._after_edge(table.hooks, record)
            await anyio.lowlevel.checkpoint()
        await self._end_once_undone(Attempt(self.session, delivery, journal))

    async def _after_edge(self, hooks: Hooks, record: TurnRecord) -> None:
        self.attempt = None
        if hooks.after_edge:
            stored = msgspec.structs.replace(record, position=self.session.version)
            await hooks.run_after_edge(self.session.name, stored)

    async def _end_once_undone(self, attempt: Attempt) -> None:
        self.attempt, version, problem = None, self.session.version, attempt.journal.entries[ENDING].error
        undone = await _undoing.advance(attempt)
        self.progressed |= undone or version != self.session.version
        if not undone:  # an undo call wakes it, and a child does not
            waited = abs(self.runtime.clock() - attempt.journal.status.waits[0].since)
            raise _Leave(Wake(attempt.delivery.handler, min(0.02 + waited / 4, _MAX_BACKOFF), idle=waited > 5))
        assert problem
        cancelled = problem.code == "cancelled" or await is_cancelled(self.runtime.ledger, attempt.delivery.id)
        hooks, error = self.host.table.hooks, Cancelled() if cancelled else Permanent(problem.message)
        with self.host.pin(attempt.flight):
            await self._after_edge(hooks, await self._fail(attempt, hooks, error))

    async def _refuse(self, delivery: Delivery, journal: Journal, error: str) -> None:
        self.progressed = True
        await _commit.refuse(Attempt(self.session, delivery, journal), error)

    async def _take_over(self, attempt: Attempt) -> None:
        status, lease = attempt.journal.status, self.runtime.settings.lease
        status.takeovers += 1
        if not self.session.latest:  # the lost attempt left no record
            status.attempts += 1
        await attempt.save()  # moves the fence
        logger.warning(
            'session "%s" is taken over from a worker that died or stalled%s', self.session.name, _during(attempt)
        )
        if status.takeovers > 1:  # the turn itself may block the event loop, and so every worker's renewals
            self.lease_length = max(lease * min(2 ** (status.takeovers - 1), 8), 2 * self.runtime.longest_stall)
            await self.runtime.ledger.renew([self.lease], self.lease_length)

    def _handler(self, delivery: Delivery, mounts: Generation) -> Handler | None:
        """If the function under a trigger has been renamed, its turns follow it."""
        found = mounts.handlers.get(delivery.handler) or mounts.handlers.get(self._renamed.get(delivery.handler, ""))
        return _undoing.UNDOER if found and delivery.undoes else found

    async def _leave_unless_ready(self, delivery: Delivery, journal: Journal) -> None:
        status, now = journal.status, self.runtime.clock()
        delay = status.due_in(now)
        if status.waiting or status.waits:
            if await still_waiting(self.runtime.ledger, status.with_holds(), now):
                raise _Leave(None if delay is None else Wake(delivery.handler, delay, idle=bool(status.waiting)))
        elif delay is not None and delay > 0:
            raise _Leave(Wake(delivery.handler, delay))
        if not self._handler(delivery, self.host.table.generation):
            logger.warning('session "%s" waits for a worker with the handler "%s"', self.session.name, delivery.handler)
            raise _Leave(Wake(delivery.handler))
        if self.draining:
            await self._leave_now(delivery, journal)
        status.waiting, status.waits, status.resume_at = [], [], None

    async def _leave_now(self, delivery: Delivery, journal: Journal, delay: float = 0.0) -> None:
        if journal.status.attempts:
            await self.session.flush(journal, Batch())
        raise _Leave(Wake(delivery.handler, delay))

    async def _run_handler(self, calls: Calls) -> msgspec.Raw | BaseException:
        """Returns the handler's result once no call is in flight, or else why there is none."""
        attempt, flight, root = calls.attempt, calls.attempt.flight, calls.attempt.root
        handler = self._handler(attempt.delivery, calls.mounts)
        if attempt.cancelled and not (handler and attempt.journal.entries):  # there is no log to rebuild
            return Cancelled()
        if handler is None:
            return Interrupted("its handler was unloaded")
        attempt.journal.status.attempts += 1
        attempt.tape.start(attempt.delivery.id, self.session.version, self.lease.token, attempt.journal.status.attempts)
        deadline = _REPLAY_DEADLINE if attempt.cancelled else handler.deadline or self.runtime.settings.deadline
        outcome: msgspec.Raw | BaseException = QuiesceError(f"the turn passed its deadline of {deadline:g} s")
        root.cancel_scope.deadline = self.runtime.loop.time() + deadline
        owned = task_owner.set(root)
        try:
            with root.cancel_scope:
                try:
                    self._check_allowed(attempt)
                    outcome = await calls.handle(handler)
                except BaseException as raised:
                    error = own_fault(raised)
                    await flight.join(root, failed=True)
                    outcome = error
        except anyio.get_cancelled_exc_class():
            await anyio.lowlevel.checkpoint_if_cancelled()  # passes only if the plugin cancelled its own task
            outcome = QuiesceError("the handler cancelled its own task")
        finally:
            task_owner.reset(owned)
            stop = flight.stop
            if in_loose_tasks := len(flight.live) > 1:
                flight.halt(stop or Interrupted(), now=True)
        if in_loose_tasks:
            with anyio.move_on_after(_REPLAY_DEADLINE):
                await flight.join(root, failed=False)
        flight.end()
        if isinstance(stop, Fenced):
            return stop
        if attempt.cancelled:
            return Cancelled()
        return stop or outcome

    def _check_allowed(self, attempt: Attempt) -> None:
        delivery, limit = attempt.delivery, self.runtime.settings.max_depth
        if delivery.event.depth > limit:
            raise Permanent(f"the chain of events that led here is longer than max_depth ({limit})")
        if attempt.journal.damaged:
            raise Permanent(f"its journal is lost, since {UNREADABLE}. A retry may repeat its effects")
        if attempt.journal.status.takeovers > _MAX_TAKEOVERS:
            raise Permanent(f"{_MAX_TAKEOVERS} workers died or stalled while running this turn{_during(attempt)}")

    async def _end(self, calls: Calls, outcome: msgspec.Raw | BaseException) -> TurnRecord | None:
        """Returns the ended turn, or None if it should run again."""
        attempt, journal, delivery = calls.attempt, calls.attempt.journal, calls.attempt.delivery
        try:
            if isinstance(outcome, msgspec.Raw):
                return await _commit.commit(attempt, calls.hooks, outcome)
            journal.digest_arguments()
            if isinstance(outcome, Parked):
                await _commit.park(attempt)
                return None
            if not isinstance(outcome, (Fenced, Cancelled, Interrupted, Conflict)):
                await attempt.reads.refresh(())  # an error that came of stale reads is only a conflict
        except _errors.LedgerError:
            raise
        except Exception as error:  # whatever it is, trying the same commit for ever would only hold the session
            journal.status.waiting, journal.status.resume_at, outcome = [], None, error
            journal.digest_arguments()
        if isinstance(outcome, Fenced):
            raise outcome
        if isinstance(outcome, Interrupted):
            logger.info('session "%s" was interrupted, and will resume: %s', self.session.name, outcome)
            await self._leave_now(delivery, journal, 0 if self.draining else self.runtime.settings.backoff)
        if isinstance(outcome, Conflict):
            self.runtime.conflicts += 1
            journal.forget_stale_undos()
            place = self.session.place
            needed = [*attempt.root.writes, *(attempt.reads.guarded() if place.losses else ())]
            await place.lose(getattr(outcome, "names", ()), needed)
            return None
        self.session.place.leave()
        if isinstance(outcome, Diverged) and journal.divergence is None:
            journal.divergence = outcome  # the handler gets one run in which to acknowledge it
            return None
        if isinstance(outcome, Cancelled) and attempt.unreturned and not attempt.cancelled:
            return None  # it runs to the end of its journal, where it may register the undo of that effect
        handler = self._handler(delivery, calls.mounts)
        if not isinstance(outcome, Cancelled) and await self._back_off(attempt, calls.hooks, handler, outcome):
            return None
        if journal.undos():
            await _undoing.begin(attempt, calls.hooks, outcome)
            return None
        return await self._fail(attempt, calls.hooks, outcome)

    async def _fail(self, attempt: Attempt, hooks: Hooks, error: BaseException) -> TurnRecord:
        try:
            return await _commit.fail(attempt, hooks, error)
        except Cancelled as late:
            return await _commit.fail(attempt, hooks, late)

    async def _back_off(self, attempt: Attempt, hooks: Hooks, handler: Handler | None, error: BaseException) -> bool:
        """Count a failure. If the turn has retries left, store when the next is due."""
        settings, status = self.runtime.settings, attempt.journal.status
        attempt.journal.forget_errors(error)
        status.failures += 1
        whole = await hooks.run_redact_error(_errors.explain(error))
        retries = settings.retries if handler is None or handler.retries is None else handler.retries
        again = _errors.worth_retrying(error) and status.failures <= retries
        if again:
            delay = min(settings.backoff * 2 ** min(status.failures - 1, 20), _MAX_BACKOFF)
            status.noted_at = self.runtime.clock()
            status.errors = [*status.errors, (status.noted_at, whole[:500])][-_ERRORS_KEPT:]
            status.resume_at = status.noted_at + delay * self.runtime.random.uniform(0.75, 1.25)
            await attempt.save()
        fate = "will be retried" if again else f"is now dead letter {attempt.delivery.id}"
        logger.warning(
            'a turn of session "%s" failed and %s: %s%s',
            self.session.name,
            fate,
            whole,
            "" if again else _frames(error),
        )
        return again


def _during(attempt: Attempt) -> str:
    started = [f'"{entry.name}"' for entry in attempt.journal.effects() if not entry.done]
    return f", in a call to {', '.join(started)}" if started else f', in "{attempt.delivery.handler}"'


def _frames(error: BaseException) -> str:
    """A plugin's own bug shows the plugin's frames."""
    cause: BaseException | None = next(_errors.leaves(error))
    while isinstance(cause, QuiesceError):
        cause = cause.__cause__
    if cause is None:
        return ""
    return "\n" + _errors.storable("".join(traceback.format_list(_errors.plugin_frames(cause))).rstrip())
