"""The end that has the turn. It makes each step in a task of its own, under the name of the task that asked."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import Context, copy_context
from itertools import count
from typing import Any

import anyio
import msgspec

from .._edge._branches import FIRST
from .._edge._places import Place
from .._edge._state import TurnState
from .._edge._timers import Timer, TimerKind
from .._edge._turn import Turn
from .._values import _json
from .._values._errors import CallError, Interrupted, Parked
from .._values._event import Event
from .._values._records import NOW, Entry
from .._values._trigger import Trigger
from ._faults import pack_error
from ._messages import Act, Answer, Ask, Drop, Opening, Round, decode_report

_LONGEST_HOLD = 1.0  # a far end that is blocked must not put off its call's time-out for longer


class _Ending(msgspec.Struct):
    result: Any
    error: BaseException | None


class NearEnd:
    """What `serve_turn` returns.

    Give the far end `opening()`, and then each message that is sent. Pass those that it sends to `receive`, in order
    and with none lost. `has_acted` says whether the code has done more than read, so that a second try would differ.
    """

    def __init__(self, turn: Turn, send: Callable[[bytes], None], part: str = "") -> None:
        self.has_acted = False
        self._turn = turn
        self._send = send
        self._attempt = turn._attempt  # noqa: SLF001
        self._frame = turn._frame  # noqa: SLF001
        self._seed = f"{self._frame.id} {part}"
        self._loop = self._attempt.runtime.loop
        self._inbox: deque[Round | _Ending] = deque()
        self._arrived: asyncio.Future[None] | None = None
        self._pump: asyncio.Task[Any] | None = None  # the task that is in `run`
        self._steps: dict[int, asyncio.Task[None]] = {}
        self._answers = 0
        self._hold: asyncio.TimerHandle | None = None
        self._readings: dict[str, Entry] = {}  # of the time
        self._is_closed = False

    def opening(self) -> bytes:
        turn = self._turn
        replay = self._attempt.replay
        for number in count():
            entry = self._attempt.journal.entries.get(self._reading_id(number))
            if entry is None:
                break
            self._readings[entry.alias] = entry
        divergence = turn.divergence
        opening = Opening(
            id=turn.id,
            session=turn.session,
            scope=turn.scope,
            number=turn.number,
            handler=turn.handler,
            context=dict(turn.context),
            options=dict(turn.options),
            event=msgspec.Raw(_json.dumps(turn.event)),
            idempotency_key=turn.idempotency_key,
            seed=self._seed,
            times={alias: _json.decode(entry.result) for alias, entry in self._readings.items()},
            versions=replay.versions.get(self._frame.id, {}),
            has_passed=replay.has_passed(self._frame),
            divergence=(divergence.cause, [*divergence.effects]) if divergence else None,
        )
        return _json.dumps(opening)

    def receive(self, message: bytes | msgspec.Raw) -> None:
        try:
            report = decode_report(message)
            if isinstance(report, Act):
                return self._show(report)
        except ValueError as error:
            return self.fail(CallError(f"the other process sent something that cannot be used: {error}", retry=False))
        if report.moves or self._inbox or self._arrived is None:
            return self._put(report)
        return self._note_blocked(report)

    def finish(self, result: Any) -> None:
        """Have `run` return this, once it has done all that was received before."""
        self._put(_Ending(result, None))

    def fail(self, error: BaseException) -> None:
        """Have `run` raise this."""
        if self._attempt.flight.is_frozen:  # the turn is parked, so it has only lost what was kept in memory
            return self._attempt.flight.halt(Parked())
        return self._put(_Ending(None, error))

    async def run(self) -> Any:
        """Serve the turn until `finish` or `fail`."""
        self._pump = asyncio.current_task(self._loop)
        try:
            while True:
                item = await self._next()
                if isinstance(item, Round):
                    await self._play(item)
                elif item.error:
                    raise item.error
                else:
                    return item.result
        finally:
            self._is_closed = True
            self._set_resting(False)
            self._release()
            if self._steps:
                await self._stop_steps()

    # The far end's reports

    def _put(self, item: Round | _Ending) -> None:
        if self._is_closed:
            return
        self._inbox.append(item)
        self._set_resting(False)
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    async def _next(self) -> Round | _Ending:
        if not self._inbox:
            self._arrived = self._loop.create_future()
            try:
                await self._arrived
            finally:
                self._arrived = None
        return self._inbox.popleft()

    async def _play(self, report: Round) -> None:
        for move in report.moves:
            if isinstance(move, Ask):
                self._begin(move)
                await asyncio.sleep(0)  # so that it has asked the kernel before the next move is made
            elif isinstance(move, Drop):
                if move.number in self._steps:
                    self._steps[move.number].cancel()
                    await asyncio.sleep(0)
            else:
                await self._act(move)
        self._note_blocked(report)

    def _note_blocked(self, report: Round) -> None:
        if report.answers_seen == self._answers and not self._is_closed:
            self._set_resting(report.is_resting and not self._inbox)
            self._release()

    def _set_resting(self, is_resting: bool) -> None:
        """The task in `run` stands for all of the code's tasks, so the turn can be parked only while they rest."""
        flight = self._attempt.flight
        if self._pump and is_resting:
            flight.resting.add(self._pump)
            flight.stir()
        elif self._pump:
            flight.resting.discard(self._pump)

    # Handing over one outcome at a time

    def _answer(self, answer: Answer) -> None:
        if self._is_closed:
            return
        outcomes = self._attempt.outcomes_of(self._frame)
        if self._hold:
            self._hold.cancel()
        self._hold = self._loop.call_later(_LONGEST_HOLD, self._release, context=Context())
        outcomes.is_running_elsewhere = True
        self._answers += 1
        self._set_resting(False)
        answer.has_passed = self._attempt.replay.has_passed(self._frame)
        self._send(_json.dumps(answer))

    def _release(self) -> None:
        outcomes = self._frame.outcomes
        if self._hold:
            self._hold.cancel()
            self._hold = None
        if outcomes:
            outcomes.is_running_elsewhere = False
            outcomes.stir()

    # Steps

    def _begin(self, ask: Ask) -> None:
        self.has_acted |= ask.verb not in ("value", "page", "history", "timer")
        self._attempt.outcomes_of(self._frame)
        self._steps[ask.number] = asyncio.Task(self._make(ask), loop=self._loop)

    async def _make(self, ask: Ask) -> None:
        answer = Answer(ask.number)
        place = Place(ask.line, 0) if ask.line else None
        try:
            with self._attempt.outcomes_of(self._frame).branches.acting_as(ask.branch, place):
                answer.value = msgspec.Raw(_json.dumps(await self._outcome(ask.verb, _json.decode(ask.args))))
        except asyncio.CancelledError:
            if ask.verb == "timer" or self._attempt.flight.stop or self._frame.is_cancelled():
                return
            answer.is_cancelled = True
        except Exception as error:
            answer.error = pack_error(error)
        finally:
            del self._steps[ask.number]
        self._answer(answer)

    def _outcome(self, verb: str, args: dict[str, Any]) -> Awaitable[Any]:
        turn = self._turn
        if "context" in args:
            turn = turn.with_context(**args.pop("context"))
        state = TurnState(self._attempt, self._frame)
        verbs: dict[str, Callable[..., Awaitable[Any]]] = {
            "call": lambda **args: turn.call(**args, type=msgspec.Raw),
            "wait": lambda **args: turn.wait(**args, type=msgspec.Raw),
            "send": turn.send,
            "sleep": lambda seconds: turn.sleep(math.inf if seconds is None else seconds),
            "hold": turn.hold,
            "history": turn.history,
            "value": state._value,  # noqa: SLF001
            "page": state._page,  # noqa: SLF001
            "timer": self._timer,
        }
        return verbs[verb](**args)

    async def _timer(self, seconds: float, set_by: str | None, is_sleep: bool, is_idle: bool) -> None:
        ran_out = self._loop.create_future()
        if is_idle:
            asyncio.current_task().set_name("idle")  # type: ignore[union-attr]
        action = (_resolve, (ran_out,), copy_context())
        timer = Timer(self._attempt, self._frame, self._loop.time() + seconds, action, TimerKind(set_by, is_sleep))
        try:
            with nullcontext() if is_sleep else self._attempt.flight.rest():
                await ran_out
        finally:
            timer.cancel()

    async def _stop_steps(self) -> None:
        """As for code that fails beside its turn, a "once" call that it leaves behind runs to its end."""
        flight = self._attempt.flight
        is_cancelled = anyio.current_effective_deadline() == -math.inf
        kept = {frame.branch for frame in flight.live if frame.parent is self._frame and frame.in_once}
        if kept and not is_cancelled:
            return
        steps = [*self._steps.values()]
        for step in steps:
            step.cancel()
        with anyio.CancelScope(shield=True), flight.rest():
            await asyncio.wait(steps)

    # Acts

    def _show(self, act: Act) -> None:
        args = _json.decode(act.args)
        if act.verb == "usage":  # it counts even if the call has been cancelled
            self._turn.record_usage(**args)
        elif not self._is_closed:
            self.has_acted = True
            self._turn.output(args["kind"], args["data"])

    async def _act(self, act: Act) -> None:
        turn = self._turn
        args = _json.decode(act.args)
        self.has_acted = True
        if act.verb == "stage":
            TurnState(self._attempt, self._frame)._stage(**args)  # noqa: SLF001
        elif act.verb == "emit":
            turn.emit(**args)
        elif act.verb == "log":
            turn.log(**args)
        elif act.verb == "deliver":
            turn.deliver(_json.convert(args["trigger"], Trigger), _json.convert(args["event"], Event | None))
        elif act.verb == "acknowledge":
            turn.acknowledge()
        elif act.verb == "refuse":
            turn.refuse_to_act()
        elif act.verb == "now":
            self._note_reading(**args)
        elif act.verb == "undo":
            self._undo(act.branch, args)
        elif turn.version(args["change"], args["latest"]) != args["followed"]:
            # The journal has the right one now, for the next attempt to pass on.
            await self._attempt.flight.abandon(self._frame, Interrupted("it must follow an earlier version"))

    def _undo(self, branch: str, args: dict[str, Any]) -> None:
        if branch == FIRST:
            return self._turn.undo(**args)
        with self._attempt.outcomes_of(self._frame).branches.acting_as(branch, None):
            return self._turn.undo(**args)

    def _reading_id(self, number: int) -> str:
        return _json.digest(f"{self._seed} now {number}".encode())

    def _note_reading(self, alias: str, time: float) -> None:
        frame = self._frame
        entry = self._readings.get(alias)
        if entry is None:
            entry = Entry(self._reading_id(len(self._readings)), NOW, (*frame.path, frame.id), alias=alias)
            entry.result = msgspec.Raw(_json.dumps(time))
            self._readings[alias] = entry
        if not entry.binding:
            self._attempt.replay.record_unless_stopped(frame, entry)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
