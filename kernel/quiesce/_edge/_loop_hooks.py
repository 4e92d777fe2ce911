"""How the kernel learns of the tasks, callbacks and timers that a turn's code starts.

All of them pass through four methods of the event loop, each with the context of the code that they are for. The
kernel wraps those methods on the loop that it runs on, and has anyio's cancel scopes always use them for a deadline.
Whatever belongs to no turn passes through untouched.
"""

import asyncio
import math
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from types import FrameType
from typing import Any, cast

import anyio
from anyio._backends._asyncio import CancelScope

from .._storage._waking import task_owner
from ._branches import Origin
from ._frame import Frame
from ._order import Outcomes
from ._task_order import FirstStep, StableTask, Unstarted, call_of_as_completed
from ._timers import Timer, kind_of

_MARK = "_quiesce_hooks"


def hook_into(loop: asyncio.AbstractEventLoop) -> None:
    if _MARK not in vars(loop):
        hooks = _Hooks(loop)
        CancelScope._timeout = _set_timer_of_scope  # type: ignore[method-assign,assignment]
        vars(loop)[_MARK] = hooks
        vars(loop).update(
            call_soon=hooks.call_soon, call_at=hooks.call_at, call_later=hooks.call_later, create_task=hooks.create_task
        )


class _Hooks:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._call_soon = loop.call_soon
        self._call_at = loop.call_at
        self._call_later = loop.call_later
        self._create_task = loop.create_task
        self._unstarted: dict[FrameType, Unstarted] = {}
        self._cancelled: dict[Outcomes, dict[asyncio.Task[Any], Callable[[], object]]] = {}

    def call_soon(self, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        frame = task_owner.get(None) if context is None else context.get(task_owner)
        if not (isinstance(frame, Frame) and frame.task and frame.attempt):
            return self._call_soon(callback, *args, context=context)
        subject: Any = getattr(callback, "__self__", None)
        if subject is frame.task and frame.outcomes is None:
            frame.attempt.flight.stir()
            return self._call_soon(callback, *args, context=context)

        if isinstance(subject, asyncio.Timeout):  # its time was up already, which on a rerun it may not be
            return self.call_at(self._loop.time(), callback, *args, context=context)
        outcomes = frame.attempt.outcomes_of(frame)
        is_task = isinstance(subject, asyncio.Task)
        if is_task and subject not in outcomes.branches and not subject.done():
            call = call_of_as_completed()
            if call:
                return self._start_later(call, outcomes, FirstStep(subject, callback, context))
            outcomes.branches.add(subject, outcomes.branches.origin())
        if is_task and context is not None and _is_cancelled_by_a_scope(args):
            self._wake_later(outcomes, subject, partial(context.run, callback, *args))
            handle = None  # a future keeps none
        else:
            handle = self._call_soon(callback, *args, context=context)
        if isinstance(subject, anyio.CancelScope) or (is_task and _is_cancelled_future(args)):
            outcomes.note_cancel()
        else:
            outcomes.stir()
        frame.attempt.flight.stir()
        return handle

    def _start_later(self, call: FrameType, outcomes: Outcomes, step: FirstStep) -> None:
        if call not in self._unstarted:
            self._unstarted[call] = Unstarted(call)
            self.call_soon(self._start, call, outcomes, outcomes.branches.origin(), context=step.context)
        self._unstarted[call].steps.append(step)

    def _start(self, call: FrameType, outcomes: Outcomes, origin: Origin) -> None:
        for step in self._unstarted.pop(call).settle():
            outcomes.branches.add(step.task, origin)
            self.call_soon(step.callback, context=step.context)

    def _wake_later(self, outcomes: Outcomes, task: asyncio.Task[Any], wake: Callable[[], object]) -> None:
        """A cancel scope goes through the scopes inside it in the order of a set."""
        if outcomes not in self._cancelled:
            self._cancelled[outcomes] = {}
            self._call_soon(self._wake, outcomes, context=Context())
        self._cancelled[outcomes][task] = wake

    def _wake(self, outcomes: Outcomes) -> None:
        wakes = self._cancelled.pop(outcomes)
        for task in outcomes.branches.in_order(wakes):
            wakes[task]()

    def create_task(self, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        frame = task_owner.get(None)
        if not (isinstance(frame, Frame) and frame.task and frame.attempt) or self._loop.get_task_factory():
            return self._create_task(coroutine, **options)
        stable_hash = frame.attempt.outcomes_of(frame).branches.next_hash(frame.id, coroutine, options.get("name"))
        return StableTask(coroutine, stable_hash, loop=self._loop, **options)

    def call_at(self, when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        timer = _own_timer(when, callback, args, context)
        return timer or self._call_at(when, callback, *args, context=context)

    def call_later(self, delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        timer = _own_timer(self._loop.time() + delay, callback, args, context)
        return timer or self._call_later(delay, callback, *args, context=context)


def _set_timer_of_scope(scope: CancelScope) -> None:
    """A scope whose deadline has passed already would cancel itself with no timer, and so with no record.

    A stall of the process can bring that about in one run and not in the next. So in a turn it always sets a timer.
    """
    if scope._deadline == math.inf:
        return
    loop = asyncio.get_running_loop()
    timer: Timer | asyncio.TimerHandle | None = None
    if loop.time() < scope._deadline:
        timer = loop.call_at(scope._deadline, scope._timeout)
    elif scope._host_task is asyncio.current_task():
        timer = _own_timer(scope._deadline, scope._timeout, (), None)
    if timer:
        scope._timeout_handle = cast(asyncio.TimerHandle, timer)
    else:
        scope.cancel("deadline exceeded")


def _is_cancelled_future(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and isinstance(args[0], asyncio.Future) and args[0].cancelled()


def _is_cancelled_by_a_scope(args: tuple[Any, ...]) -> bool:
    message = getattr(args[0], "_cancel_message", None) if _is_cancelled_future(args) else None
    return isinstance(message, str) and message.startswith("Cancelled via cancel scope")


def _own_timer(when: float, callback: Callable[..., Any], args: Any, context: Context | None) -> Timer | None:
    frame = task_owner.get(None) if context is None else context.get(task_owner)
    if not (isinstance(frame, Frame) and frame.task and frame.attempt):
        return None
    task = asyncio.current_task(frame.loop)
    if task is None:  # a connection's own callback sets timers too
        if not isinstance(getattr(callback, "__self__", None), (asyncio.Future, asyncio.Event, anyio.CancelScope)):
            return None
    elif not (task is frame.task or (frame.outcomes and task in frame.outcomes.branches)):
        return None
    frame.attempt.outcomes_of(frame)
    action = (callback, args, copy_context() if context is None else context)
    return frame.attempt.new_timer(frame, when, action, kind_of(when, callback))
