"""Runs the turns of one leased session: attempt after attempt, until each ends, waits or must be left."""

from collections.abc import Callable, Mapping, Sequence

import anyio
import anyio.lowlevel
import msgspec

from .._edge import _commit, _undoing
from .._edge._attempt import Attempt
from .._edge._call import Calls
from .._edge._run import LONG, Outcome, Run
from .._loader._host import Host
from .._mounts._hooks import Hooks
from .._mounts._mount import Generation
from .._mounts._tool import Handler
from .._storage._inbox import is_cancelled, still_waiting
from .._storage._journal import Journal
from .._storage._ledger import Batch, Lease, Wake
from .._storage._runtime import MAX_BACKOFF, Runtime, logger
from .._storage._session import Session
from .._storage._strays import foreign
from .._storage._waking import POLL, Signal
from .._values._decoding import UNREADABLE, Unreadable
from .._values._errors import (
    Cancelled,
    Conflict,
    Diverged,
    Fenced,
    Interrupted,
    LedgerError,
    Parked,
    Permanent,
    Stalled,
)
from .._values._records import ENDING, Delivery, Status, TurnRecord
from ._kept import KeptTurns
from ._retrying import back_off
from ._suspects import Suspects

# After a slice, a session with more to do goes to the back of the queue. It is short while every slot is busy.
_SLICE = 1.0
_SHORT_SLICE = 0.1
_TURNS_A_SHORT_SLICE = 32
_REPLAY_DEADLINE = 2.0
_LONGEST_STAY = 1.0


class _Leave(Exception):
    def __init__(self, wake: Wake | None) -> None:
        self.wake = wake


class Runner:
    def __init__(
        self,
        runtime: Runtime,
        host: Host,
        lease: Lease,
        renamed: Mapping[str, str],
        kept: KeptTurns,
        woken: Signal,
        suspects: Suspects,
    ) -> None:
        self.runtime = runtime
        self.host = host
        self.lease = lease
        self.lease_length = runtime.settings.lease
        self.session = Session(runtime, lease.session)
        self.attempt: Attempt | None = None
        self.draining = False
        self.progressed = False
        self.children: list[str] = []
        self._renamed = renamed
        self._kept = kept
        self._woken = woken
        self._suspects = suspects
        self._is_crowded: Callable[[], bool] = lambda: False
        self._parked: Run | None = None  # the current turn, if it is in memory
        self._is_taken_over = lease.taken_over

    def halt(self, reason: Exception) -> None:
        if self.attempt:
            self.attempt.flight.halt(reason, now=True)

    async def check_cancel(self) -> None:
        attempt = self.attempt
        if attempt and not attempt.cancelled and await is_cancelled(self.runtime.ledger, attempt.delivery.id):
            attempt.flight.halt(Cancelled(), now=True)

    async def run(self, is_crowded: Callable[[], bool]) -> Wake | None:
        """Handle what is in the inbox, and say when the session next needs a worker."""
        self._is_crowded = is_crowded
        await self.session.load()
        self._parked = await self._kept.take(self.session)
        if self._parked:
            self.session = self._parked.attempt.session
        try:
            wake = await self._run_inbox()
        except BaseException:
            await self._drop_parked()
            raise
        if self._parked:
            self._kept.keep(self._parked)
        return wake

    async def _run_inbox(self) -> Wake | None:
        began = self.runtime.loop.time()
        turns = 0
        is_resumed = self._parked is not None
        while delivery := await self.session.next_delivery():
            if self.draining or (turns and self._is_slice_over(began, turns)):
                return Wake(delivery.handler)
            journal = self._parked.attempt.journal if self._parked else await self.session.journal(delivery)
            try:
                await self._run_turn(delivery, journal)
            except _Leave as leave:
                return leave.wake
            finally:
                self.attempt = None
                self.lease_length = self.runtime.settings.lease
                self.session.place.leave()
                self.children += journal.take_new_children()
            if not turns and self.session.had_only_one and not is_resumed:  # whatever has come since has its own wake
                break
            self._is_taken_over = False
            turns += 1
        return None

    def _is_slice_over(self, began: float, turns: int) -> bool:
        spent = self.runtime.loop.time() - began
        if self._is_crowded():
            return spent > _SHORT_SLICE or turns >= _TURNS_A_SHORT_SLICE
        return spent > _SLICE

    async def _run_turn(self, delivery: Delivery, journal: Journal) -> None:
        if journal.status.awaits_review_before_undo():
            raise _Leave(None)
        if isinstance(delivery.event, Unreadable):
            return await self._refuse(delivery, journal, UNREADABLE)
        if delivery.scope not in (None, self.session.head.scope_for(delivery.scope)):
            return await self._refuse(delivery, journal, foreign(self.session.name, delivery.scope))
        if self._is_taken_over and any(wait.held for wait in journal.status.waits):
            journal.status.clear_waits()  # the lost attempt may have used its key up
        while ENDING not in journal.entries:
            cancelled = await self.session.is_cancelled(delivery.id)
            if not cancelled:
                await self._leave_unless_ready(delivery, journal)
            if self._parked and (cancelled or self._is_taken_over or not self._kept.is_current(self._parked)):
                await self._drop_parked()
            calls = self._parked.calls if self._parked else self._new_attempt(delivery, journal, cancelled)
            self.attempt = calls.attempt
            self.progressed = True
            with self.host.pin(calls.attempt.flight):
                if self._is_taken_over:
                    await self._take_over(calls.attempt)
                if journal.status.deaths and not self._parked and self._suspects.is_suspect(journal.status):
                    record = await self._run_as_suspect(calls)
                else:
                    record = await self._run_attempt(calls)
                if record:
                    return await self._after_edge(calls.hooks, record)
            await anyio.lowlevel.checkpoint()
        await self._end_once_undone(Attempt(self.session, delivery, journal))

    def _new_attempt(self, delivery: Delivery, journal: Journal, cancelled: bool) -> Calls:
        table = self.host.table
        attempt = Attempt(self.session, delivery, journal, cancelled=cancelled)
        return Calls(attempt, table.generation, table.hooks, traced=bool(table.hooks.after_attempt))

    async def _run_as_suspect(self, calls: Calls) -> TurnRecord | None:
        attempt = calls.attempt
        status = attempt.journal.status
        is_alone = self._suspects.must_be_alone(status)
        pause = self._suspects.until_calm(status) if is_alone and not attempt.cancelled else 0
        status.calm_at = self.runtime.clock() + pause if pause else None
        if pause:
            await attempt.save()
            message = 'session "%s" waits %.1f s for a calm, to see if workers die without it'
            logger.warning(message, self.session.name, pause)
            raise _Leave(Wake(attempt.delivery.handler, max(pause, POLL)))
        if not self._suspects.admit(self, status):
            raise _Leave(Wake(attempt.delivery.handler, POLL))
        try:
            await self._lengthen_lease(status)  # if it has stood aside, this is not the lease that took it over
            if is_alone:
                await self._wait_for_the_others(attempt)
                status.alone = True
                await attempt.save()
            return await self._run_attempt(calls)
        finally:
            self._suspects.dismiss(self, was_alone=is_alone)

    async def _wait_for_the_others(self, attempt: Attempt) -> None:
        """Only for so long, since one of them may be waiting for a turn that cannot start meanwhile."""
        logger.warning('session "%s" runs alone, since workers keep dying on it%s', self.session.name, _during(attempt))
        with anyio.move_on_after(self.runtime.settings.drain):
            while self._suspects.count_running() > 1 and not self.draining:
                await self._woken.next.wait(POLL / 10)
        if self.draining:
            raise _Leave(Wake(attempt.delivery.handler))

    async def _run_attempt(self, calls: Calls) -> TurnRecord | None:
        """Returns the ended turn, or None if it should run again."""
        run = self._parked or self._start(calls)
        self._parked = None
        if not isinstance(run, Run):
            return await self._end(calls, run, None)
        outcome = await run.until_stopped()
        calls.attempt.journal.status.clear_deaths()
        if run.is_kept:
            self._parked = run
        elif calls.hooks.after_attempt and not isinstance(outcome, Fenced):
            await calls.hooks.run_after_attempt(calls.trace(run.began, is_parked=isinstance(outcome, Parked)))
        return await self._end(calls, outcome, run.wake_at)

    def _start(self, calls: Calls) -> Run | Exception:
        """Start the handler, or say why it cannot run."""
        attempt = calls.attempt
        status = attempt.journal.status
        handler = self._handler(attempt.delivery, calls.mounts)
        if attempt.cancelled and not (handler and attempt.journal.entries):  # there is no log to rebuild
            return Cancelled()
        if handler is None:
            return Interrupted("its handler was unloaded")
        status.attempts += 1
        attempt.broadcast.start(attempt.delivery.id, self.session.version, self.lease.token, status.attempts)
        refusal = self._refusal(attempt)
        if refusal:
            return Cancelled() if attempt.cancelled else Permanent(refusal)
        if attempt.cancelled:
            return Run(calls, handler, _REPLAY_DEADLINE)
        return Run(calls, handler, handler.deadline or self.runtime.settings.deadline, may_keep=True)

    def _refusal(self, attempt: Attempt) -> str | None:
        limit = self.runtime.settings.max_depth
        if attempt.delivery.event.depth > limit:
            return f"the chain of events that led here is longer than max_depth ({limit})"
        if attempt.journal.damaged:
            return f"its journal is lost, since {UNREADABLE}. A retry may repeat its effects"
        deaths = attempt.journal.status.takeovers and self._suspects.fatal_deaths(attempt.journal.status)
        if deaths:
            return f"{deaths} workers died or stalled while running this turn{_during(attempt)}"
        return None

    async def _drop_parked(self) -> None:
        run = self._parked
        self._parked = None
        if run:
            await run.stop(Parked())

    async def _after_edge(self, hooks: Hooks, record: TurnRecord) -> None:
        self.attempt = None
        if hooks.after_edge:
            stored = msgspec.structs.replace(record, position=self.session.version)
            await hooks.run_after_edge(self.session.name, stored)

    async def _end_once_undone(self, attempt: Attempt) -> None:
        self.attempt = None
        version = self.session.version
        undone = await _undoing.advance(attempt)
        self.progressed |= undone or version != self.session.version
        if not undone:  # its last undo call wakes it, and a child does not
            waited = abs(self.runtime.clock() - attempt.journal.status.waits[0].since)
            raise _Leave(Wake(attempt.delivery.handler, min(0.02 + waited / 4, MAX_BACKOFF), idle=waited > 5))
        problem = attempt.journal.entries[ENDING].error
        assert problem
        error: Exception = Permanent(problem.message)
        if problem.code == "cancelled" or await is_cancelled(self.runtime.ledger, attempt.delivery.id):
            error = Cancelled()
        hooks = self.host.table.hooks
        with self.host.pin(attempt.flight):
            await self._after_edge(hooks, await self._fail(attempt, hooks, error))

    async def _refuse(self, delivery: Delivery, journal: Journal, error: str) -> None:
        self.progressed = True
        await _commit.refuse(Attempt(self.session, delivery, journal), error)

    async def _take_over(self, attempt: Attempt) -> None:
        self._is_taken_over = False
        status = attempt.journal.status
        self._suspects.count_death(attempt.journal)
        if not self.session.latest:  # the lost attempt left no record
            status.attempts += 1
        await attempt.save()  # moves the fence
        logger.warning(
            'session "%s" is taken over from a worker that died or stalled%s', self.session.name, _during(attempt)
        )
        await self._lengthen_lease(status)

    async def _lengthen_lease(self, status: Status) -> None:
        if status.takeovers > 1:  # the turn itself may block the event loop, and so every worker's renewals
            longer = self.runtime.settings.lease * min(2 ** (status.takeovers - 1), 8)
            self.lease_length = max(longer, 2 * self.runtime.longest_stall)
            await self.runtime.ledger.renew([self.lease], self.lease_length)

    def _handler(self, delivery: Delivery, mounts: Generation) -> Handler | None:
        """If the function under a trigger has been renamed, its turns follow it."""
        found = mounts.handlers.get(delivery.handler) or mounts.handlers.get(self._renamed.get(delivery.handler, ""))
        return _undoing.UNDOER if found and delivery.undoes else found

    async def _leave_unless_ready(self, delivery: Delivery, journal: Journal) -> None:
        status = journal.status
        if status.waiting or status.waits:
            if await self._is_still_waiting(journal):
                delay = status.due_in(self.runtime.clock())
                if delay is None:
                    raise _Leave(None)
                raise _Leave(Wake(delivery.handler, max(delay, 0), idle=bool(status.waiting)))
        elif (delay := status.due_in(self.runtime.clock())) and delay > 0:
            raise _Leave(Wake(delivery.handler, delay))
        if not self._handler(delivery, self.host.table.generation):
            logger.warning('session "%s" waits for a worker with the handler "%s"', self.session.name, delivery.handler)
            raise _Leave(Wake(delivery.handler))
        if self.draining:
            await self._leave_now(delivery, journal)
        status.clear_waits()

    async def _is_still_waiting(self, journal: Journal) -> bool:
        """A long turn keeps its lease through a short wait, or the next worker would have to run it from the top."""
        loop = self.runtime.loop
        status = journal.status.with_holds()
        leave_at = loop.time() + _LONGEST_STAY
        while True:
            woken = self._woken.next
            if not await still_waiting(self.runtime.ledger, status, self.runtime.clock()):
                return False
            left = leave_at - loop.time()
            if not self._parked or self.draining or self._is_crowded() or left <= 0:
                return True
            due_in = status.due_in(self.runtime.clock())
            if due_in is not None and due_in <= left:
                await woken.wait(due_in)
            elif self._parked.entries_at_start >= LONG:  # it has had to be run from the top already
                await woken.wait(left)
            else:
                return True

    async def _leave_now(self, delivery: Delivery, journal: Journal, delay: float = 0.0) -> None:
        await self._drop_parked()
        if journal.status.attempts:
            await self.session.flush(journal, Batch())
        raise _Leave(Wake(delivery.handler, delay))

    async def _end(self, calls: Calls, outcome: Outcome, wake_at: float | None) -> TurnRecord | None:
        attempt = calls.attempt
        journal = attempt.journal
        try:
            if isinstance(outcome, msgspec.Raw):
                return await _commit.commit(attempt, calls.hooks, outcome)
            journal.digest_arguments()
            if isinstance(outcome, Parked):
                await _commit.park(attempt, wake_at)
                self.session.place.leave()
                return None
            if not isinstance(outcome, (Fenced, Cancelled, Interrupted, Conflict)):
                await attempt.reads.refresh(())  # an error that came of stale reads is only a conflict
        except LedgerError:
            raise
        except Exception as error:  # whatever it is, trying the same commit for ever would only hold the session
            outcome = error
            await self._drop_parked()
            journal.status.clear_waits()
            journal.digest_arguments()
        return await self._end_without_result(calls, outcome)

    async def _end_without_result(self, calls: Calls, error: BaseException) -> TurnRecord | None:
        attempt = calls.attempt
        journal = attempt.journal
        if isinstance(error, Fenced):
            raise error
        if isinstance(error, Stalled):
            logger.warning('session "%s" will be tried again, since %s', self.session.name, error)
            await self._leave_now(attempt.delivery, journal, self.runtime.backoff(journal.status.stalls))
        if isinstance(error, Interrupted):
            logger.info('session "%s" was interrupted, and will resume: %s', self.session.name, error)
            await self._leave_now(attempt.delivery, journal, 0 if self.draining else self.runtime.settings.backoff)
        if isinstance(error, Conflict):
            await self._lose(attempt, getattr(error, "names", ()))
            return None
        self.session.place.leave()
        if attempt.claims.has_failed_trial():
            return None
        if isinstance(error, Diverged) and journal.divergence is None:
            journal.divergence = error  # the handler gets one run in which to acknowledge it
            return None
        if isinstance(error, Cancelled):
            if attempt.unreturned and not attempt.cancelled:
                return None  # it runs to the end of its journal, where it may register the undo of that effect
        elif await back_off(attempt, calls.hooks, self._handler(attempt.delivery, calls.mounts), error):
            return None
        if journal.undos():
            await _undoing.begin(attempt, calls.hooks, error)
            return None
        return await self._fail(attempt, calls.hooks, error)

    async def _lose(self, attempt: Attempt, changed: Sequence[str]) -> None:
        self.runtime.conflicts += 1
        attempt.journal.forget_stale_undos()
        attempt.claims.read_again(changed)
        place = self.session.place
        if attempt.journal.status.lost_while_held:
            place.expect_slow_run()
        needed = [*attempt.root.writes]
        if place.losses:
            needed += attempt.reads.guarded()
        await place.lose(changed, needed)

    async def _fail(self, attempt: Attempt, hooks: Hooks, error: BaseException) -> TurnRecord:
        try:
            return await _commit.fail(attempt, hooks, error)
        except Cancelled as late:
            return await _commit.fail(attempt, hooks, late)


def _during(attempt: Attempt) -> str:
    started = [f'"{entry.name}"' for entry in attempt.journal.effects() if not (entry.done or entry.abandoned)]
    return f", in a call to {', '.join(started)}" if started else f', in "{attempt.delivery.handler}"'
