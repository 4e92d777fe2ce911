"""An attempt from its start to its end. A worker, `deploy check` and `replay` all run a handler through this."""

import asyncio
import math
import weakref
from collections.abc import Callable
from contextvars import copy_context

import anyio
import msgspec

from .._mounts._tool import Handler
from .._storage._waking import task_owner
from .._values._errors import Cancelled, Fenced, Interrupted, Parked, QuiesceError
from .._values._fault import own_fault
from ._branches import Task, is_idle
from ._call import Calls
from ._flight import Inside
from ._loop_hooks import hook_into
from ._timers import pending_timers
from ._watch import Watch

Outcome = msgspec.Raw | BaseException  # the handler's result, or why there is none

LONG = 32  # entries in a journal. To rerun a shorter one costs less than to keep its turn in memory.
_LOOSE_CALLS_END = 2.0
_STAY_AWAKE = 1.0


class DeadlinePassed(QuiesceError):
    pass


class Run:
    """The handler runs in a task and a context of its own, so a turn that is parked can also be kept as it is."""

    def __init__(self, calls: Calls, handler: Handler, deadline: float, *, may_keep: bool = False) -> None:
        self.calls = calls
        self.attempt = calls.attempt
        self.began = self.attempt.runtime.clock()
        self.entries_at_start = len(self.attempt.journal.entries)
        self._deadline = deadline
        self._may_keep = may_keep
        self._loop = self.attempt.runtime.loop
        self._outcome: Outcome = DeadlinePassed(f"the turn passed its deadline of {deadline:g} s")
        self._parked_tasks: list[Task] = []
        hook_into(self._loop)
        context = copy_context()
        context.run(task_owner.set, None)
        self._task = asyncio.Task(self._run_handler(handler), context=context)
        # Weakly, or a cycle would keep all that the turn has made until the collector runs.
        run = weakref.proxy(self)
        self._watch = Watch(self.attempt, self._task, lambda: run.seconds_to_stay_awake(), lambda: run.start_deadline())

    @property
    def is_kept(self) -> bool:
        return self.attempt.flight.is_frozen

    @property
    def wake_at(self) -> float | None:
        return self._watch.wake_at

    async def until_stopped(self) -> Outcome:
        """Return once no call is in flight. If that is with `Parked` and it `is_kept`, this may be called again."""
        flight = self.attempt.flight
        try:
            if self.is_kept:
                await self._thaw()
            while await self._watch.until_parkable():
                if self._can_be_kept():
                    self._freeze()
                    return Parked()
                self.halt(Parked())
        except BaseException:
            await self.stop(Interrupted("the worker stopped"))
            raise
        if isinstance(flight.stop, Fenced):
            return flight.stop
        if self.attempt.cancelled:
            return Cancelled()
        return flight.stop or self._outcome

    def halt(self, reason: Exception) -> None:
        flight = self.attempt.flight
        if isinstance(reason, Parked) and not self._watch.was_forced:
            self._parked_tasks = [task for task in flight.tasks() if not is_idle(task)]
        flight.halt(reason, now=not isinstance(reason, Parked))

    async def stop(self, reason: Exception) -> None:
        self.halt(reason)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    def when_ended(self, callback: Callable[[], object]) -> None:
        self._task.add_done_callback(lambda _: callback())

    def start_deadline(self) -> None:
        """It starts again after each wait, whether or not the turn was parked for that."""
        self.attempt.root.cancel_scope.deadline = self._loop.time() + self._deadline

    async def _run_handler(self, handler: Handler) -> None:
        attempt = self.attempt
        flight = attempt.flight
        root = attempt.root
        root.attempt = attempt
        self.start_deadline()
        try:
            with Inside(root):
                try:
                    self._outcome = await self.calls.handle(handler)
                except BaseException as raised:
                    error = own_fault(raised)
                    await flight.join(root, failed=True)
                    self._outcome = error
        except asyncio.CancelledError:
            if not root.cancel_scope.cancel_called:
                self._outcome = QuiesceError("the handler cancelled its own task")
        finally:
            await self._end()

    async def _end(self) -> None:
        flight = self.attempt.flight
        try:
            if len(flight.live) > 1:
                stop = flight.stop
                flight.halt(stop or Interrupted(), now=True)
                with anyio.move_on_after(_LOOSE_CALLS_END):
                    await flight.join(self.attempt.root, failed=False)
                flight.stop = stop
            for task in self._parked_tasks:  # nothing is left that could wake them
                if task is not self._task:
                    task.cancel()
        finally:
            flight.end()
            flight.changed.fire()
            flight.needs_watching.fire()

    # Keeping a long turn in memory while it is parked, so that its cost is linear in its steps

    def _is_long(self) -> bool:
        return self._may_keep and len(self.attempt.journal.entries) >= LONG

    def _can_be_kept(self) -> bool:
        """Nothing of it may run while it has no lease, and it may hold no permit and no thread."""
        flight = self.attempt.flight
        if not self._is_long() or self._watch.was_forced or flight.open_contexts:
            return False
        if any(frame.in_thread for frame in flight.live):
            return False
        return not any(wait.held for wait in flight.waits) and not any(map(is_idle, flight.tasks()))

    def seconds_to_stay_awake(self) -> float:
        """For a short wait, a long turn is better off awake."""
        return _STAY_AWAKE if self._is_long() and not self._can_be_kept() else 0.0

    def _freeze(self) -> None:
        self.attempt.flight.is_frozen = True
        self.attempt.root.cancel_scope.deadline = math.inf
        for timer in pending_timers(self.attempt):
            timer.pause()

    async def _thaw(self) -> None:
        flight = self.attempt.flight
        await self._watch.look()
        self.start_deadline()
        flight.is_frozen = False
        for timer in pending_timers(self.attempt):
            timer.resume()
        for frame in flight.live:
            if frame.outcomes:
                frame.outcomes.stir()
