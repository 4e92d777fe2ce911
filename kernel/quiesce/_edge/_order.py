"""The order in which one frame's code sees its outcomes, which is what makes concurrent code replay.

Code that runs in several tasks behaves the same whenever it is given the same outcomes in the same order, and runs
until all its tasks block before it is given the next. So the kernel hands over one outcome at a time: the result of a
call or a read, the end of a wait, a timer that has run out, or word that a cancelled call has stopped. Each entry of
the journal keeps its place in that order.

A rerun is handed the recorded outcomes first, in their order. Until it has had them all, nothing new begins. A call
that the first run gave up is therefore cancelled at the same point, and is not made again.

If the code does not ask for the next recorded outcome, the rerun is stuck. One of its tasks may be at work outside the
journal, so it waits for that. Otherwise the code has changed: it lets the new steps of that branch go first, and if
there are none it skips the outcome. If two branches then see their outcomes in another order than before, the turn has
diverged.
"""

import asyncio
import heapq
import math
from collections import deque
from collections.abc import Callable
from contextvars import Context
from itertools import count
from typing import TYPE_CHECKING

import anyio

from .._values._records import TIMER, Entry
from ._branches import Branches, are_related
from ._flight import PATIENCE, Flight
from ._frame import Frame
from ._replay import Replay
from ._resting import first_at_work, is_behind_a_lock, place_of
from ._step import Step

if TYPE_CHECKING:
    from ._timers import Timer

_MOST_ROUNDS = 10_000  # of the event loop. Code that is busy for longer spins until it gets an outcome.
_ROUNDS_OF_CANCELS = 12
_FIRST_LOOK = 0.005
_LOCK_PATIENCE = 2.0
_EFFORT = 5000


class Outcomes:
    def __init__(self, frame: Frame, flight: Flight, replay: Replay) -> None:
        assert frame.task
        self.branches = Branches(frame.task, frame.step_counts | frame.observation_counts)
        self.timers: dict[Timer, None] = {}  # that are pending
        self.claimed_timers: set[str] = set()  # the entries of pending timers that the code has set again
        self.open: dict[str, Step] = {}
        self.is_closed = False
        self.is_running_elsewhere = False  # the code is in another process, and has not blocked since its last outcome
        self._frame = frame
        self._flight = flight
        self._replay = replay
        self._loop = asyncio.get_running_loop()
        self._unowned = Context()

        self._recorded = deque(replay.history_of(frame))
        self._recorded_ids = {entry.id for entry in self._recorded}
        self._skipped: dict[str, Entry] = {}
        self._last_recorded: Entry | None = None
        self._after_history: list[Callable[[], None]] = []

        self._deferred: dict[Step, asyncio.Future[None]] = {}  # new steps that have yet to begin
        self._unnamed: dict[Step, asyncio.Future[None]] = {}  # steps that wait to see if their rivals are claimed
        self._ready: list[tuple[float, int, Step]] = []  # a heap of new outcomes, by the time at which they came about
        self._numbers = count()
        self._looking = 0
        self._handing: Step | None = None
        self._joiners: list[asyncio.Future[None]] = []

        self._is_pumping = False
        self._is_stirred = False
        self._is_cancelling = False
        self._rounds = 0
        self._silent_rounds = 0  # with nothing but cancels

        self._next_look: asyncio.TimerHandle | None = None
        self._stuck_since = 0.0
        self._is_nobody_at_work = False
        self._is_out_of_patience = False

    # What steps do

    def add(self, step: Step) -> None:
        self.open[step.id] = step
        self._looking += step.is_looking

    def rename(self, step: Step, id: str) -> None:
        del self.open[step.id]
        self.open[id] = step

    async def until_it_may_begin(self, step: Step) -> None:
        await self._wait_in(self._deferred, step)

    async def until_rivals_are_settled(self, step: Step) -> None:
        await self._wait_in(self._unnamed, step)

    async def _wait_in(self, waiting: dict[Step, asyncio.Future[None]], step: Step) -> None:
        waiting[step] = self._loop.create_future()
        self.stir()
        try:
            with self._flight.rest():
                await waiting[step]
        finally:
            waiting.pop(step, None)

    def has_looked(self, step: Step) -> None:
        if step.is_looking:
            step.is_looking = False
            self._looking -= 1
            self.stir()

    async def until_its_turn(self, step: Step, came_about: float | None) -> None:
        """From its return until `remove` or `pass_turn`, none of the frame's code runs."""
        turn = self._loop.create_future()
        self.offer(step, lambda: _resolve(turn), came_about)
        with anyio.CancelScope(shield=True), self._flight.rest():  # it may hold the only copy of an effect's result
            await turn

    def offer(self, step: Step, on_turn: Callable[[], None], came_about: float | None) -> None:
        """`came_about` is by the event loop's clock, and by default now."""
        step.on_turn = on_turn
        self.has_looked(step)
        if step.id not in self._recorded_ids:
            time = self._loop.time() if came_about is None else came_about
            heapq.heappush(self._ready, (time, next(self._numbers), step))
        self.stir()

    def pass_turn(self, step: Step) -> None:
        """It has nothing to hand over after all, and will ask again."""
        if self._handing is step:
            self._handing = None
        self.stir()

    def remove(self, step: Step) -> None:
        step.on_turn = None
        self.open.pop(step.id, None)
        if not step.is_timer:  # one that is cancelled before its turn was not the recorded one
            self._recorded_ids.discard(step.id)
        self.has_looked(step)
        self.pass_turn(step)

    def after_history(self, callback: Callable[[], None]) -> None:
        self._after_history.append(callback)
        self.stir()

    def is_recorded(self, step: Step) -> bool:
        return step.id in self._recorded_ids

    async def until_quiet(self) -> None:
        self._joiners.append(quiet := self._loop.create_future())
        self.stir()
        await quiet

    def close(self) -> None:
        """The frame has ended. What it leaves behind goes its own way."""
        self.is_closed = True
        self.branches.prune()
        self._stop_looking()
        for timer in [*self.timers]:
            timer.let_go()
        for step in [*self.open.values()]:
            step.give_up()
        self.stir()

    # Telling when all its tasks have blocked. The loop runs callbacks in the order in which they were scheduled. So if
    # none of the frame's is scheduled while one of ours waits to run, then none is left when ours does.

    def stir(self) -> None:
        """Some of the frame's code has been scheduled, or one of its steps has changed."""
        if self._is_pumping:
            self._is_stirred = True
        elif self._ready or self._recorded or self._deferred or self._unnamed or self._joiners or self._after_history:
            self._is_pumping = True
            self._rounds = 0
            self._silent_rounds = 0
            self._loop.call_soon(self._pump, context=self._unowned)

    def note_cancel(self) -> None:
        """A cancel is on its way to one of its tasks.

        A cancel scope of anyio's sends one each round for as long as a task is in it, and asyncio's task group catches
        each and waits on. So cancels that lead to nothing else are no sign of work.
        """
        if not self._is_pumping:
            self.stir()
        self._is_cancelling = True

    def _pump(self) -> None:
        self._rounds += 1
        self._silent_rounds = 0 if self._is_stirred else self._silent_rounds + 1
        is_at_work = self._is_stirred and self._rounds < _MOST_ROUNDS
        is_unwinding = self._is_cancelling and self._silent_rounds < _ROUNDS_OF_CANCELS and self._rounds < _MOST_ROUNDS
        self._is_stirred = False
        self._is_cancelling = False
        if is_at_work or is_unwinding:
            self._loop.call_soon(self._pump, context=self._unowned)
            return
        self._is_pumping = False
        self._advance()
        self._flight.stir()

    @property
    def is_busy(self) -> bool:
        return self._is_pumping or self._is_handing() or self._next_look is not None

    # Choosing the next outcome

    def _advance(self) -> None:
        if self._flight.is_frozen or (self._is_handing() and not self._is_stopping()):
            return
        if self._joiners:
            self._resolve_all(self._joiners)
        if self.is_closed or self._flight.stop or self._frame.is_cancelled() or self._replay.is_acknowledged:
            self._drop_history()
        while entry := self._next_recorded():
            step = self.open.get(entry.id)
            if step and step.on_turn:
                return self._hand_over_recorded(step, entry)
            if step and step not in self._deferred:  # it is on its way
                return None
            if self._get_unstuck(entry):
                return None
            self._skip(entry)
        return self._go_on_live()

    def _is_handing(self) -> bool:
        return self._handing is not None or self.is_running_elsewhere

    def _is_stopping(self) -> bool:
        """The stop waits until each effect's result is stored, so that result must not wait for a step that has met
        the stop. The order no longer matters, since the code can begin nothing more.
        """
        return self._flight.stop is not None and not self._frame.in_once

    def _next_recorded(self) -> Entry | None:
        while self._recorded and self._recorded[0].id not in self._recorded_ids:
            self._recorded.popleft()
        return self._recorded[0] if self._recorded else None

    def _hand_over_recorded(self, step: Step, entry: Entry) -> None:
        self._recorded_ids.remove(entry.id)
        self._last_recorded = entry
        self._hand_over(step)

    def _go_on_live(self) -> None:
        while self._after_history:
            self._after_history.pop(0)()
        if self._unnamed:
            if self._has_nobody_at_work():
                self._let_go(self._unnamed, [*self._unnamed])
            return
        self._stop_looking()
        # What came about while no worker ran must go in its own order, and a timer may cancel a call that is to begin.
        self._let_go(self._deferred, [step for step in self._deferred if step.is_looking])
        if self._looking and not self._is_stopping():
            return
        step = self._earliest()
        if step is None or not step.is_timer:
            self._let_go(self._deferred, [*self._deferred])
        if step:
            heapq.heappop(self._ready)
            self._check_order(step)
            self._hand_over(step)

    def _earliest(self) -> Step | None:
        while self._ready and self._ready[0][2].on_turn is None:
            heapq.heappop(self._ready)
        return self._ready[0][2] if self._ready else None

    def _hand_over(self, step: Step) -> None:
        on_turn = step.on_turn
        assert on_turn
        step.on_turn = None
        self._handing = step
        self._note_progress()
        on_turn()

    def _let_go(self, waiting: dict[Step, asyncio.Future[None]], steps: list[Step]) -> None:
        for step in steps:
            _resolve(waiting.pop(step))
            self._note_progress()

    def _resolve_all(self, futures: list[asyncio.Future[None]]) -> None:
        while futures:
            _resolve(futures.pop())

    # A rerun that is stuck

    def _get_unstuck(self, awaited: Entry) -> bool:
        """Do what may lead the code to ask for the awaited outcome. False if nothing can."""
        if awaited.name == TIMER and any(timer.stand_for(awaited) for timer in [*self.timers]):
            return True
        if self._put_in(awaited, lambda step: step.branch == awaited.branch or not awaited.branch):
            return True
        if not self._has_nobody_at_work():
            self._put_in(awaited, lambda step: step.is_timer and are_related(step.branch, awaited.branch))
            return True
        if self._unnamed:
            self._let_go(self._unnamed, [*self._unnamed])
            return True
        return self._put_in(awaited, lambda step: are_related(step.branch, awaited.branch))

    def _put_in(self, awaited: Entry, may_go_first: Callable[[Step], bool]) -> bool:
        """Let steps that the history lacks go ahead of it. True if there are any."""
        steps = [step for step in self.open.values() if step.id not in self._recorded_ids and may_go_first(step)]
        for step in steps:
            if step.on_turn:
                if step.id not in self._skipped:
                    step.before = awaited.before or awaited.order
                self._check_order(step)
                self._hand_over(step)
                return True
        new = [step for step in steps if not (step.is_timer or step in self._unnamed or self._replay.holds(step.id))]
        self._let_go(self._deferred, [step for step in new if step in self._deferred])
        return bool(new)

    def skip_if_stuck(self) -> bool:
        """The whole turn is at rest, so the new steps that went first will bring nothing."""
        entry = self._next_recorded()
        if entry:
            self._skip(entry)
            self.stir()
        return entry is not None

    def _skip(self, entry: Entry) -> None:
        self._recorded_ids.remove(entry.id)
        self._skipped[entry.id] = entry

    def _drop_history(self) -> None:
        for entry in self._recorded:
            step = self.open.get(entry.id)
            if step and step.on_turn and entry.id in self._recorded_ids:
                heapq.heappush(self._ready, (-math.inf, next(self._numbers), step))
        self._recorded.clear()
        self._recorded_ids.clear()
        self._skipped.clear()
        self._is_out_of_patience = True

    def _check_order(self, step: Step) -> None:
        late = self._skipped.pop(step.id, None)
        early = self._last_recorded
        if late is None or early is None or late.abandoned or late.name == TIMER:
            return
        if self._replay.has_read_anew():  # the recorded order is that of a run with other values
            return
        is_inverted = (late.before or late.order) < (early.before or early.order)
        if is_inverted and not are_related(late.branch, early.branch):
            self._flight.halt(self._replay.out_of_order(late, early, step.line()))

    def _has_nobody_at_work(self) -> bool:
        """If that is not yet known it looks soon, and then advances."""
        if self._is_nobody_at_work or self._is_out_of_patience:
            return True
        if all(task in self._flight.resting for task in self.branches):
            return True
        if self._next_look is None:
            self._stuck_since = self._loop.time()
            self._next_look = self._loop.call_later(_FIRST_LOOK, self._look, context=self._unowned)
        return False

    def _look(self) -> None:
        self._next_look = None
        waited = self._loop.time() - self._stuck_since
        self._is_out_of_patience = waited > PATIENCE
        sleeps = (timer for timer in self.timers if timer.is_sleep and not (timer.is_due or timer.is_idle))
        sleeping = next((timer.task for timer in sleeps), None)
        held: list[object] = [timer.action for timer in self.timers]
        resting = self._flight.tasks_at_rest()
        self.branches.prune()
        at_work = sleeping or first_at_work({*self.branches}, resting, held, _EFFORT)
        # Its own tasks may hold what another turn needs before that one lets go of the lock.
        is_locked_out = at_work and waited > _LOCK_PATIENCE and is_behind_a_lock(at_work)
        if at_work and is_locked_out and (stalled := self._replay.stall(place_of(at_work))):
            return self._flight.halt(stalled)
        self._is_out_of_patience = waited > PATIENCE
        if self._is_out_of_patience or not at_work:
            self._is_nobody_at_work = True
            return self.stir()
        self._next_look = self._loop.call_later(min(waited, 1), self._look, context=self._unowned)
        return None

    def _note_progress(self) -> None:
        self._is_nobody_at_work = False
        self._stop_looking()

    def _stop_looking(self) -> None:
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
