"""The timers that a frame's code sets: each `asyncio.sleep`, `asyncio.timeout`, `wait_for` and cancel scope's deadline.

One that runs out is an outcome like any other. It is handed over in its turn and journalled, so a rerun meets it at the
same point. One that is still pending when the journal is stored keeps its end through a restart.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
import msgspec

from .._storage._waking import task_owner
from .._values import _json
from .._values._records import TIMER, Entry
from ._branches import FIRST, is_idle
from ._frame import Frame
from ._naming import name_observation
from ._places import calling_code

if TYPE_CHECKING:
    from ._attempt import Attempt

_MOST_SLEPT_AGAIN = 60.0  # in one attempt
_counts_time_awake: ContextVar[Frame | None] = ContextVar("_counts_time_awake", default=None)


Action = tuple[Callable[..., Any], Any, Context]  # a callback, its arguments and its context


class TimerKind(NamedTuple):
    """A timer's length may be random, or what is left of some other time. So it is known by what sets it."""

    set_by: str | None
    is_sleep: bool


def kind_of(when: float, callback: Callable[..., Any]) -> TimerKind:
    function = getattr(callback, "__qualname__", "")
    is_sleep = function.endswith(("set_result", "_set_result_unless_cancelled")) and math.isfinite(when)
    code = calling_code()
    return TimerKind(code.f_code.co_name if code else None, is_sleep)


def run_action(action: Action, when: float, loop: asyncio.AbstractEventLoop) -> None:
    callback, args, _ = action
    scope = getattr(callback, "__self__", None)
    if isinstance(scope, anyio.CancelScope) and scope.deadline == when:
        # A rerun is early, and anyio looks at the clock before it believes its timer.
        scope.deadline = min(when, loop.time())
    else:
        callback(*args)


class Timer:
    """Stands in for the `TimerHandle` that the event loop would give."""

    def __init__(self, attempt: "Attempt", frame: Frame, when: float, action: Action, kind: TimerKind) -> None:
        assert frame.outcomes
        self.task = asyncio.current_task()
        self.is_idle = self.task is not None and is_idle(self.task)
        self.is_durable = _counts_time_awake.get() is not frame and not self.is_idle
        self._attempt = attempt
        self._outcomes = frame.outcomes
        self._loop = attempt.runtime.loop
        self._when = when
        self.action = action
        self._is_cancelled = False
        self.is_due = False
        self._handle: asyncio.TimerHandle | None = None
        self._left = 0.0  # while it is paused

        self.is_sleep = kind.is_sleep
        self._step = name_observation(attempt, frame, f"timer {kind.set_by} {kind.is_sleep}")
        self._step.is_timer = True
        self.branch = self._step.branch
        self._clock_ahead = attempt.runtime.clock() - self._loop.time()  # of the event loop's
        self._due = when  # which is sooner if an earlier attempt set it
        self._seconds = when - self._loop.time()
        self._stored = attempt.journal.entries.get(self._step.id)
        self._start()

    # What asyncio and anyio use

    def cancel(self) -> None:
        self._is_cancelled = True
        self._disarm()
        if self in self._outcomes.timers:
            del self._outcomes.timers[self]
            self._outcomes.remove(self._step)
            self._note_met()

    def _note_met(self) -> None:
        """So that after a deploy no other timer takes its stored end."""
        stored = self._stored
        is_own = self._step.id in self._outcomes.claimed_timers
        if stored and is_own and not (stored.done or stored.abandoned or self._attempt.flight.stop):
            self._attempt.journal.put(msgspec.structs.replace(stored, abandoned=True))

    def cancelled(self) -> bool:
        return self._is_cancelled

    def when(self) -> float:
        return self._when

    # Running out

    def _start(self) -> None:
        self._outcomes.timers[self] = None
        self._outcomes.add(self._step)
        if self._outcomes.is_recorded(self._step):
            self._outcomes.claimed_timers.add(self._step.id)
            if self._is_slept_again():
                self._arm(self._when)
            else:
                self._run_out()
            return
        self._arm(self._when)
        if self._stored and self._is_like(self._stored):
            self._outcomes.claimed_timers.add(self._stored.id)
        if self._attempt.replay.pending_timers_of(self._step.parent):
            # Not before then, for the history may show that the code left the timer's block in time.
            self._outcomes.after_history(self._keep_stored_end)

    def _is_slept_again(self) -> bool:
        """A sleep may give time to I/O, which a rerun does again. But a ticker's long history must not stall it."""
        attempt = self._attempt
        if not (self.is_sleep and self.branch == FIRST and attempt.is_live):
            return False
        attempt.slept_again += self._seconds
        return attempt.slept_again < min(_MOST_SLEPT_AGAIN, attempt.root.cancel_scope.deadline - self._when)

    def _is_like(self, entry: Entry) -> bool:
        is_as_long = math.isclose(entry.seconds or 0, self._seconds, rel_tol=0.01, abs_tol=0.05)
        return is_as_long and entry.branch == self.branch and entry.waited == self.is_sleep

    def _adopt(self, entry: Entry) -> None:
        """A deploy has moved the timer to another function, or put another before it."""
        self._attempt.rename(self._step, entry.id)
        self._stored = entry

    def stand_for(self, ran_out: Entry) -> bool:
        """Take the place of a recorded timer that no code has set again, if this can be that one."""
        if self._step.id in self._outcomes.claimed_timers or self.is_due or not self._is_like(ran_out):
            return False
        self._adopt(ran_out)
        self._run_out()
        return True

    def _keep_stored_end(self) -> None:
        if self._is_cancelled or self.is_due:
            return
        claimed = self._outcomes.claimed_timers
        if self._stored and self._stored.abandoned:  # that one was met, and this one is still pending
            claimed.discard(self._stored.id)
            self._stored = None
        for entry in () if self._step.id in claimed else self._attempt.replay.pending_timers_of(self._step.parent):
            is_free = not (entry.abandoned or entry.id in claimed or entry.id in self._outcomes.open)
            if is_free and self._is_like(entry):
                claimed.add(entry.id)
                self._adopt(entry)
                break
        if self._stored is None or self._stored.done:
            return
        self._due = min(self._due, _json.decode(self._stored.result) - self._clock_ahead)
        if self._due > self._loop.time():
            self._arm(self._due)
        else:
            self._run_out()

    def _arm(self, when: float) -> None:
        self._disarm()
        self._handle = self._loop.call_at(when, self._run_out, context=Context())

    def _disarm(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None

    def _run_out(self) -> None:
        self._disarm()
        self.is_due = True
        if self._outcomes.is_closed:
            self._schedule()
            return
        self._outcomes.offer(self._step, self._hand_over, self._due)

    def _hand_over(self) -> None:
        attempt = self._attempt
        stored = self._stored
        if not (stored and stored.done):
            self._step.order = attempt.journal.next_order()
            entry = self._step.entry(TIMER, seconds=self._seconds, waited=self.is_sleep)
            is_waiting = attempt.flight.waiters or attempt.replay.has_yet_to_reach_a_wait()
            if stored and stored.binding and is_waiting:  # so it stays run out, as a wait's own time-out does
                entry.binding = True
                attempt.journal.put(entry)
            else:
                if stored:  # if the turn fails of it, a retry gets the whole time again
                    attempt.journal.put(msgspec.structs.replace(stored, binding=False))
                attempt.replay.observe(self._step.parent, entry)
        attempt.replay.match(self._step.id)
        attempt.note_awake()
        del self._outcomes.timers[self]
        self._schedule()
        self._outcomes.remove(self._step)

    def _schedule(self) -> None:
        self._loop.call_soon(self._call, context=self.action[2])

    def _call(self) -> None:
        if not self._is_cancelled:
            run_action(self.action, self._when, self._loop)

    def let_go(self) -> None:
        """Its frame has ended, so it is an ordinary timer from now on."""
        del self._outcomes.timers[self]
        self._outcomes.remove(self._step)
        if self.is_due:
            self._schedule()
        elif self._handle is None:
            self.resume()

    # Parking

    def end(self) -> float | None:
        """When a parked turn must be woken for it."""
        if not (self.is_durable and math.isfinite(self._due)):
            return None
        return self._attempt.runtime.clock() + self._due - self._loop.time()

    def store(self, *, binding: bool) -> None:
        stored = self._stored
        until = self.end()
        if until is None or (stored and (stored.done or stored.binding or not binding)):
            return
        if stored:
            until = min(until, _json.decode(stored.result))
        self._stored = self._step.entry(TIMER, done=False, binding=binding, result=msgspec.Raw(_json.dumps(until)))
        self._stored.seconds = self._seconds
        self._stored.waited = self.is_sleep
        self._attempt.journal.put(self._stored)
        self._outcomes.claimed_timers.add(self._step.id)

    def pause(self) -> None:
        if self._handle and not self.is_durable:
            self._left = self._handle.when() - self._loop.time()
            self._disarm()

    def resume(self) -> None:
        if self._handle is None and not self.is_due:
            self._due = self._loop.time() + self._left
            self._arm(self._due)


@contextmanager
def awake_time(frame: Frame) -> Iterator[None]:
    """The timers that the frame's code sets in this block count only time for which the turn is not parked."""
    earlier = _counts_time_awake.set(frame)
    try:
        yield
    finally:
        _counts_time_awake.reset(earlier)


async def unrecorded_sleep(seconds: float) -> None:
    owned = task_owner.set(None)
    try:
        await asyncio.sleep(seconds)
    finally:
        task_owner.reset(owned)


def pending_timers(attempt: "Attempt") -> list[Timer]:
    return [timer for frame in attempt.flight.live if frame.outcomes for timer in frame.outcomes.timers]


def store_deadlines(frame: Frame, *, binding: bool) -> None:
    """Keep the ends of the time-outs around an effect or a wait. Others may guard I/O, which a rerun begins anew."""
    for call in frame.lineage():
        if call.parent and call.parent.outcomes:
            for timer in call.parent.outcomes.timers:
                if not timer.is_sleep and call.branch.startswith(timer.branch):
                    timer.store(binding=binding)
