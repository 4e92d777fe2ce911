"""Watching an attempt while some of it waits: to end its waits in place, or to say that it can be parked.

A turn can be parked when every call has finished or is waiting, and nothing outside the turn could wake any of its
tasks. If that cannot be shown, it stays awake.
"""

import asyncio
import math
from collections.abc import Callable

from .._storage._runtime import logger
from .._storage._state import read_cell
from .._storage._waking import POLL
from .._values._errors import Cancelled, Conflict, Diverged, Fenced, Interrupted, LedgerError
from . import _commit
from ._attempt import Attempt
from ._branches import Task
from ._flight import Waiter
from ._resting import first_at_work, place_of
from ._timers import pending_timers
from ._waits import end_of

_FIRST_LOOK = 0.02  # also how long a held turn stays awake, in case it is called at once
_MANY_HOLDS = 8
_TELL_AFTER = 5.0
_EXCUSED_FOR = 0.05  # seconds that a task gets before it is passed over, by `Turn.park_with_calls`
_EFFORTS = (300, 5000, 100_000)  # of the searches for a task at work, while nothing stirs


class Watch:
    def __init__(
        self, attempt: Attempt, handler: Task, stay_awake: Callable[[], float], on_wait_end: Callable[[], None]
    ) -> None:
        """`stay_awake` says for how long a hold or a short sleep is waited for in place."""
        self.was_forced = False  # the turn is parked with a task at work
        self.wake_at: float | None = None  # when the turn, once parked, needs a worker even if no key is set
        self._attempt = attempt
        self._handler = handler
        self._stay_awake = stay_awake
        self._on_wait_end = on_wait_end
        self._flight = attempt.flight
        self._loop = attempt.runtime.loop
        self._began = 0.0
        self._last_look = 0.0
        self._holds = 0
        self._holds_since = 0.0  # when their number last changed
        self._has_told = False
        self._at_work: Task | None = None
        self._next_search = 0.0
        self._searches = 0  # since anything stirred
        self._stirs = 0

    async def until_parkable(self) -> bool:
        """False if the handler ends first."""
        flight = self._flight
        while not self._handler.done():
            if flight.stop or not (flight.waiters or flight.stragglers):
                await flight.needs_watching.next.wait()
                continue
            flight.is_watched = True
            try:
                if await self._watch():
                    return True
            finally:
                flight.is_watched = False
        return False

    async def _watch(self) -> bool:
        flight = self._flight
        self._began = self._last_look = self._loop.time()
        self._next_search = 0.0
        while (flight.waiters or flight.stragglers) and not (flight.stop or self._handler.done()):
            changed = flight.changed.next
            is_quiet = await self._is_quiet()
            if is_quiet and (left := self._time_left_for_holds()) > 0:
                await changed.wait(min(left, POLL))
                continue
            if is_quiet and self._is_all_at_rest():
                if self._move_stragglers(math.inf):
                    continue
                if self._may_park():
                    return self._decide_to_park(is_forced=False)
            elif is_quiet:
                if self._move_stragglers(self._loop.time() - self._began):
                    continue
                if self._is_only_excused_work_left() and self._may_park():
                    return self._decide_to_park(is_forced=False)
                if self._must_park():
                    return self._decide_to_park(is_forced=True)
            pause = self._until_next_look()
            if pause <= 0:
                await self.look(at_holds=is_quiet)
            else:
                await changed.wait(min(pause, self._until_next_search()) if is_quiet else pause)
        return False

    # Is anything at work?

    async def _is_quiet(self) -> bool:
        flight = self._flight
        if not flight.is_quiet():
            return False
        stirs = flight.stirs
        for _ in range(2):  # for callbacks that were scheduled already, and then for a cancel scope's next try
            await asyncio.sleep(0)
        is_busy = any(frame.outcomes and frame.outcomes.is_busy for frame in flight.live)
        has_ended = any(waiter.ended.done() for waiter in flight.waiters.values())
        return stirs == flight.stirs and flight.is_quiet() and not (is_busy or has_ended or flight.stop)

    def _is_all_at_rest(self) -> bool:
        flight = self._flight
        tasks = flight.tasks()
        resting = flight.tasks_at_rest()
        if resting.issuperset(tasks):
            return True
        now = self._loop.time()
        if self._stirs != flight.stirs:
            self._stirs = flight.stirs
            self._searches = 0
            self._next_search = min(self._next_search, now + _FIRST_LOOK)
        if now < self._next_search:
            return False
        effort = _EFFORTS[self._searches] if self._searches < len(_EFFORTS) else _EFFORTS[0]
        timers = pending_timers(self._attempt)
        sleeping = next((timer.task for timer in timers if timer.is_sleep and not timer.is_idle), None)
        self._at_work = sleeping or first_at_work(tasks, resting, [timer.action for timer in timers], effort)
        if self._at_work:
            self._next_search = now + min(_FIRST_LOOK * 10**self._searches / 4, 10 * POLL)
            self._searches = min(self._searches + 1, len(_EFFORTS))
        return self._at_work is None

    def _until_next_search(self) -> float:
        left = self._next_search - self._loop.time()
        return left if left > 0 else math.inf

    def _move_stragglers(self, waited: float) -> bool:
        """A rerun that is stuck goes on without what it waits for. True if it does."""
        flight = self._flight
        if waited == math.inf and any(frame.outcomes.skip_if_stuck() for frame in flight.live if frame.outcomes):
            return True
        impatient = [each for each in flight.stragglers if each.patience <= waited and not each.is_given_up]
        for straggler in impatient:
            straggler.is_given_up = True
        if impatient:
            flight.stir()
        return bool(impatient)

    # Parking

    def _time_left_for_holds(self) -> float:
        """A rerun, or a look, must ask about each held call again. So both wait longer, the more there are."""
        flight = self._flight
        holds = len(flight.waiters)
        if holds < _MANY_HOLDS or flight.stragglers or not all(each.wait.held for each in flight.waiters.values()):
            return 0.0
        if self._is_near_its_deadline():
            return 0.0
        now = self._loop.time()
        if holds != self._holds:
            self._holds = holds
            self._holds_since = now
        return self._holds_since + holds * _FIRST_LOOK - now

    def _may_park(self) -> bool:
        flight = self._flight
        if flight.stragglers or not flight.waiters:
            return False
        if not self._attempt.is_live or self._is_near_its_deadline():
            return True
        now = self._attempt.runtime.clock()
        stay_awake = self._stay_awake()
        for wait in flight.waits:
            if wait.held and self._attempt.journal.status.lost_while_held:  # a rerun would pay for its calls again
                return False
            if wait.held and now - wait.since < max(_FIRST_LOOK, stay_awake):
                return False
            if wait.until is not None and wait.until - now <= stay_awake:
                return False
        return True

    def _must_park(self) -> bool:
        flight = self._flight
        if flight.stragglers or not (flight.waiters and self._at_work):
            return False
        if self._is_near_its_deadline():
            self._tell('session "%s" waits for "%s", and its deadline parks it, with its task at %s at work')
            return True
        if not self._has_told and self._loop.time() - self._began > _TELL_AFTER:
            self._tell('session "%s" waits for "%s", and cannot be parked while its task at %s is at work')
            self._has_told = True
        return False

    def _is_only_excused_work_left(self) -> bool:
        """Whether all that seems to be at work belongs to frames that have said not to wait for their own tasks."""
        flight = self._flight
        excused: set[Task] = set()
        for frame in flight.live:
            if frame.parks_with_its_calls and frame.outcomes:
                excused.update(frame.outcomes.branches)
        if not excused or self._loop.time() - self._began < _EXCUSED_FOR:
            return False
        timers = pending_timers(self._attempt)
        if any(timer.is_sleep and not timer.is_idle for timer in timers):
            return False
        resting = flight.tasks_at_rest() | excused
        return not first_at_work(flight.tasks(), resting, [timer.action for timer in timers], _EFFORTS[1])

    def _is_near_its_deadline(self) -> bool:
        return self._loop.time() + 2 * POLL > self._attempt.root.cancel_scope.deadline

    def _tell(self, message: str) -> None:
        assert self._at_work
        logger.warning(message, self._attempt.session.name, self._flight.waits[0].key, place_of(self._at_work))

    def _decide_to_park(self, *, is_forced: bool) -> bool:
        attempt = self._attempt
        is_waiting = not all(wait.held for wait in self._flight.waits)
        ends = []
        for timer in pending_timers(attempt):
            timer.store(binding=is_waiting)
            if not timer.is_sleep and (end := timer.end()) is not None:
                ends.append(end)
        if is_forced:  # the work that is cut short must run again, and less often the longer the turn has waited
            now = attempt.runtime.clock()
            ends.append(now + max(now - min(wait.since for wait in self._flight.waits), POLL))
        self.wake_at = min(ends, default=None)
        self.was_forced = is_forced
        return True

    # Ending waits in place

    def _until_next_look(self) -> float:
        waited = self._last_look - self._began
        pause = self._last_look + min(_FIRST_LOOK + waited / 4, POLL) - self._loop.time()
        now = self._attempt.runtime.clock()
        for waiter in self._flight.waiters.values() if self._attempt.is_live else ():
            if waiter.wait.until is not None and not (waiter.wait.held or waiter.ended.done()):
                pause = min(pause, waiter.wait.until - now)
        return pause

    async def look(self, *, at_holds: bool = False) -> None:
        """End the waits whose key is set or whose time is up."""
        try:
            if self._attempt.is_live:
                await self._look(at_holds)
        except (Cancelled, Conflict, Fenced, Diverged) as reason:
            self._flight.halt(reason, now=isinstance(reason, Fenced))
        except LedgerError as error:
            self._flight.halt(Interrupted(str(error)))
        self._last_look = self._loop.time()

    async def _look(self, at_holds: bool) -> None:
        attempt = self._attempt
        if not all(waiter.is_stored for waiter in self._flight.waiters.values()):
            await _commit.store_waits(attempt)
        waiters = [
            each for each in self._flight.waiters.values() if each.is_stored and (at_holds or not each.wait.held)
        ]
        now = attempt.runtime.clock()
        cells = {key: await read_cell(attempt.runtime.ledger, key) for key in _keys_of(waiters)}
        for waiter in waiters:
            waiter.follow_clock(now)
            end = end_of(waiter.wait, cells[waiter.wait.key], now)
            if end and not waiter.ended.done():
                waiter.ended.set_result(end)
                self._on_wait_end()


def _keys_of(waiters: list[Waiter]) -> list[str]:
    return [*dict.fromkeys(waiter.wait.key for waiter in waiters)]
