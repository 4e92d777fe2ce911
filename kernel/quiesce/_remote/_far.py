"""The end that has the code. It follows the code's tasks and timers as an attempt does, and reports when they block."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from itertools import count
from typing import Any, cast

import anyio
import msgspec

from .._edge._attempt import Attempt
from .._edge._branches import FIRST, Task, is_idle, running_task
from .._edge._flight import Flight, Inside
from .._edge._frame import Frame
from .._edge._loop_hooks import hook_into
from .._edge._order import Outcomes
from .._edge._performing import Uncancellable
from .._edge._places import calling_place
from .._edge._replay import Replay
from .._edge._resting import first_at_work
from .._edge._timers import Action, TimerKind, run_action
from .._edge._turn import Turn
from .._mounts._mount import Generation
from .._storage._journal import Journal
from .._storage._state import Reads
from .._storage._waking import task_owner
from .._values import _json
from .._values._errors import QuiesceError
from .._values._fault import own_fault
from ._far_turn import FarTurn
from ._faults import unpack_error
from ._messages import Act, Answer, Ask, Drop, Opening, Round, decode_answer, decode_opening

_MOST_ROUNDS = 10_000  # of the event loop
_FIRST_LOOK = 0.005
_LOOK_A_TASK = 0.0002  # a look at many tasks takes long, so it waits for a longer lull
_LONGEST_LOOK = 1.0
_NUMBERS_HANDED_ON = 10**9
_EFFORT = 5000
_GREATEST_EFFORT = 100_000


class FarEnd:
    """Runs code whose turn is in another process, behind a `NearEnd`.

    Without `journals_timers` the code's sleeps and time-outs are its own affair, which saves two messages for each.
    `mounts` is what it gets as `turn.mounts`.
    """

    def __init__(
        self,
        opening: bytes | msgspec.Raw,
        send: Callable[[bytes], None],
        *,
        journals_timers: bool = True,
        clock: Callable[[], float] = time.time,
        mounts: Generation | None = None,
    ) -> None:
        self._code = Code(decode_opening(opening), send, journals_timers, clock, mounts)

    def receive(self, message: bytes | msgspec.Raw) -> None:
        self._code.receive(decode_answer(message))

    async def run(self, function: Callable[[Turn], Awaitable[Any]]) -> Any:
        """Call it with what stands in for the turn. All that it did has been sent when this returns or raises."""
        code = self._code
        hook_into(code.loop)
        context = copy_context()
        context.run(task_owner.set, None)
        task = asyncio.Task(code.run(function), context=context)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            code.cut_off()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])
            raise
        result, error = task.result()
        if error:
            raise error
        return result


class _Timer:
    """Stands in for a `TimerHandle`. The near end says when it has run out."""

    def __init__(self, code: "Code", number: int, when: float, action: Action) -> None:
        self.action = action
        self._code = code
        self._number = number
        self._when = when
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._code.timers.pop(self._number, None) and math.isfinite(self._when):
            self._code.add(Drop(self._number))

    def cancelled(self) -> bool:
        return self._is_cancelled

    def when(self) -> float:
        return self._when

    def run_out(self) -> None:
        if not self._is_cancelled:
            run_action(self.action, self._when, self._code.loop)


class Code:
    """To the event loop's hooks it is an attempt, whose one frame has no journal."""

    def __init__(
        self,
        opening: Opening,
        send: Callable[[bytes], None],
        journals_timers: bool,
        clock: Callable[[], float],
        mounts: Generation | None,
    ) -> None:
        self.opening = opening
        self.clock = clock
        self.mounts = mounts
        self.loop = asyncio.get_running_loop()
        self.runtime = self
        self.frame = Frame(opening.idempotency_key, opening.handler, loop=asyncio.get_running_loop())
        self.flight = Flight(self.frame)
        self.timers: dict[int, _Timer] = {}
        self.send = send
        self._journals_timers = journals_timers
        self._numbers = count(opening.first_number)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._moves: list[Ask | Drop | Act] = []
        self._answers: deque[Answer] = deque()
        self._seen = opening.answers_seen
        self._reported = opening.answers_seen  # of those seen
        self._handed_on: Callable[[bytes], None] | None = None
        self._is_settling = False
        self._next_look: asyncio.TimerHandle | None = None
        self._all_answered: asyncio.Future[None] | None = None
        self._is_resting = False  # as last reported
        self._left_behind: list[Task] = []
        self._is_cut_off = False
        self._has_ended = False

    # What the event loop's hooks use

    def outcomes_of(self, frame: Frame) -> Outcomes:
        if frame.outcomes is None:
            nothing = Replay(Journal(frame.id), cast(Reads, None), self.flight)
            frame.outcomes = Outcomes(frame, self.flight, nothing)
        return frame.outcomes

    def new_timer(self, frame: Frame, when: float, action: Action, kind: TimerKind) -> _Timer | None:
        if not self._journals_timers or self._is_cut_off:
            return None
        number = next(self._numbers)
        timer = self.timers[number] = _Timer(self, number, when, action)
        if math.isfinite(when):
            task = running_task()
            args = {"seconds": when - self.loop.time(), **kind._asdict(), "is_idle": bool(task and is_idle(task))}
            self.add(Ask(number, self.branch(), None, "timer", msgspec.Raw(_json.dumps(args))))
        return timer

    # Its life

    async def run(self, function: Callable[[Turn], Awaitable[Any]]) -> tuple[Any, BaseException | None]:
        self.frame.attempt = cast(Attempt, self)
        try:
            with Inside(self.frame):
                try:
                    result = await function(cast(Turn, FarTurn(self, {})))
                except BaseException as error:
                    return None, own_fault(error)
                await self._join()
                return result, None
        except asyncio.CancelledError:
            pass
        finally:
            self._end()
        return None, QuiesceError("it cancelled its own task")

    async def _join(self) -> None:
        """Wait for the calls that loose tasks have made, or are about to."""
        while self.frame.outcomes:
            await self.frame.outcomes.until_quiet()
            if not self._asked:
                return
            self._all_answered = self.loop.create_future()
            with self.flight.rest():
                await self._all_answered

    def cut_off(self) -> None:
        """No answer will come."""
        self._is_cut_off = True
        if self._is_resting:  # nothing is left that could wake them
            self._left_behind = [task for task in self.flight.tasks() if not (is_idle(task) or task is self.frame.task)]
        self.frame.cancel_scope.cancel()
        self._let_go()

    def _end(self) -> None:
        self._report(is_resting=False)
        self._has_ended = True
        for task in self._left_behind:
            task.cancel()
        self._let_go()

    def _let_go(self) -> None:
        self._stop_looking()
        for timer in self.timers.values():
            self.loop.call_at(timer.when(), timer.run_out, context=Context())
        self.timers.clear()
        asked = self._asked
        self._asked = {}
        for future in asked.values():
            if not (future.cancel() or future.done()):
                future.set_result(None)

    # What the code does

    def branch(self) -> str:
        task = running_task()
        if task is None or self.frame.outcomes is None:
            return FIRST
        branch = self.frame.outcomes.branches.of(task)
        return branch.name() if branch else FIRST

    def check_open(self) -> None:
        if self._has_ended and self._is_cut_off and task_owner.get(None) is self.frame:
            raise asyncio.CancelledError  # a loose task that it left behind has done nothing wrong
        if self._has_ended:
            raise QuiesceError("this turn has ended: use a Turn only until its handler, tool or hook returns")

    def act(self, verb: str, **args: Any) -> None:
        self.check_open()
        self._on_loop(self.add, Act(self.branch(), verb, msgspec.Raw(_json.dumps(args))))

    def show(self, verb: str, args: bytes) -> None:
        """At once, since the code may go on for long without blocking."""
        self._on_loop(self.send, _json.dumps(Act("", verb, msgspec.Raw(args))))

    def _on_loop(self, function: Callable[[Any], None], argument: Any) -> None:
        if asyncio._get_running_loop() is self.loop:  # noqa: SLF001
            function(argument)
        else:
            self.loop.call_soon_threadsafe(function, argument, context=Context())

    async def ask(self, verb: str, **args: Any) -> msgspec.Raw:
        self.check_open()
        if self._is_cut_off:
            raise asyncio.CancelledError
        number = next(self._numbers)
        place = calling_place()
        self.add(Ask(number, self.branch(), place.line() if place else None, verb, msgspec.Raw(_json.dumps(args))))
        answered = self._asked[number] = self.loop.create_future()
        self.frame.children += 1
        try:
            with self.flight.rest():
                answer: Answer = await self._answer_to(number, answered)
        finally:
            self.frame.children -= 1
        if answer.is_cancelled:
            raise asyncio.CancelledError
        if answer.error:
            raise unpack_error(answer.error)
        return answer.value

    async def _answer_to(self, number: int, answered: asyncio.Future[Any]) -> Any:
        try:
            return await answered
        except asyncio.CancelledError:
            if number in self._asked:  # word that the step has stopped is an outcome too, and comes in its turn
                stopped = self._asked[number] = Uncancellable()
                self.add(Drop(number))
                with anyio.CancelScope(shield=True):
                    await stopped
            raise

    def add(self, move: Ask | Drop | Act) -> None:
        self._moves.append(move)
        self._settle()

    # Lockstep

    def receive(self, answer: Answer) -> None:
        if self._handed_on:
            self._seen += 1
            self._reported += 1
            self._handed_on(_json.dumps(answer))
        else:
            self._answers.append(answer)
            self._settle()

    def hand_on(self, send: Callable[[bytes], None]) -> Opening:
        """Pass the answers to code in a third process, until `take_back`."""
        self._report(is_resting=False)
        self._handed_on = send
        first = next(self._numbers)
        self._numbers = count(first + _NUMBERS_HANDED_ON)
        return msgspec.structs.replace(self.opening, answers_seen=self._seen, first_number=first)

    def take_back(self) -> None:
        self._handed_on = None

    def _settle(self) -> None:
        self._stop_looking()
        if not (self._is_settling or self._has_ended or self._is_cut_off):
            self._is_settling = True
            self.loop.call_soon(self._until_blocked, self.flight.stirs, 0, context=Context())

    def _until_blocked(self, stirs: int, rounds: int) -> None:
        if self.frame.outcomes:
            self.frame.outcomes.after_history(self._on_blocked)
        elif stirs != self.flight.stirs and rounds < _MOST_ROUNDS:
            self.loop.call_soon(self._until_blocked, self.flight.stirs, rounds + 1, context=Context())
        else:
            self._on_blocked()

    def _on_blocked(self) -> None:
        self._is_settling = False
        if self._has_ended or self._is_cut_off or self._handed_on:
            return
        if self._answers:
            self._report(is_resting=False)
            self._hand_over(self._answers.popleft())
            self._settle()
            return
        tasks = self.flight.tasks()
        is_resting = self.flight.tasks_at_rest().issuperset(tasks)
        self._report(is_resting=is_resting)
        if not is_resting and (self._asked or self.timers):
            self._look_after(_FIRST_LOOK + _LOOK_A_TASK * len(tasks))

    def _hand_over(self, answer: Answer) -> None:
        self._seen += 1
        self._is_resting = False
        self.opening.has_passed = answer.has_passed
        timer = self.timers.pop(answer.number, None)
        if timer:
            self.loop.call_soon(timer.run_out, context=timer.action[2])
        asked = self._asked.pop(answer.number, None)
        if asked and not asked.done():
            asked.set_result(answer)
        if self._all_answered and not (self._asked or self._all_answered.done()):
            self._all_answered.set_result(None)

    def _report(self, *, is_resting: bool) -> None:
        if not self._is_cut_off and (self._moves or is_resting or self._reported != self._seen):
            moves = self._moves
            self._moves = []
            self._reported = self._seen
            self._is_resting = is_resting
            self.send(_json.dumps(Round(moves, self._seen, is_resting)))

    def _look_after(self, pause: float) -> None:
        self._next_look = self.loop.call_later(pause, self._look, pause, context=Context())

    def _look(self, pause: float) -> None:
        effort = _EFFORT if pause < _LONGEST_LOOK / 4 else _GREATEST_EFFORT
        held: list[object] = [timer.action for timer in self.timers.values()]
        if first_at_work(self.flight.tasks(), self.flight.tasks_at_rest(), held, effort):
            self._look_after(min(2 * pause, _LONGEST_LOOK))
        else:
            self._report(is_resting=True)

    def _stop_looking(self) -> None:
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None
