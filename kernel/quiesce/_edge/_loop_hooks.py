"""How the kernel learns of the tasks, callbacks and timers that a turn's code starts.

All of them pass through three methods of the event loop, each with the context of the code that they are for. The kernel
wraps those methods on the loop that it runs on. Whatever belongs to no turn passes through untouched.
"""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any
from weakref import WeakSet

import anyio

from .._storage._waking import task_owner
from ._attempt import Attempt
from ._branches import is_idle
from ._frame import Frame
from ._timers import Timer

_hooked = WeakSet[asyncio.AbstractEventLoop]()
_hooking = threading.Lock()


def hook_into(loop: asyncio.AbstractEventLoop) -> None:
    if loop in _hooked:
        return
    with _hooking:
        _hooked.add(loop)
    real_soon = loop.call_soon
    real_at = loop.call_at
    real_later = loop.call_later

    def call_soon(callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        handle = real_soon(callback, *args, context=context)
        frame = task_owner.get(None) if context is None else context.get(task_owner)
        if isinstance(frame, Frame) and frame.task and frame.attempt:
            _note_scheduled(frame.attempt, frame, getattr(callback, "__self__", None))
        return handle

    def call_at(when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        return _own_timer(when, callback, args, context) or real_at(when, callback, *args, context=context)

    def call_later(delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        timer = _own_timer(loop.time() + delay, callback, args, context)
        return timer or real_later(delay, callback, *args, context=context)

    vars(loop).update(call_soon=call_soon, call_at=call_at, call_later=call_later)


def _note_scheduled(attempt: Attempt, frame: Frame, subject: object) -> None:
    """`subject` is the object whose method has been scheduled."""
    if subject is frame.task:
        if frame.outcomes:
            frame.outcomes.stir()
    elif isinstance(subject, anyio.CancelScope):
        attempt.outcomes_of(frame).note_spin()
        return
    else:
        outcomes = attempt.outcomes_of(frame)
        if isinstance(subject, asyncio.Task) and subject not in outcomes.branches and not subject.done():
            outcomes.branches.add(subject)
        outcomes.stir()
    attempt.flight.stir()


def _own_timer(when: float, callback: Callable[..., Any], args: Any, context: Context | None) -> Timer | None:
    frame = task_owner.get(None) if context is None else context.get(task_owner)
    if not (isinstance(frame, Frame) and frame.task and frame.attempt):
        return None
    task = asyncio.current_task()
    if task is None or is_idle(task):  # a connection's own callback sets timers too
        return None
    if task is not frame.task and not (frame.outcomes and task in frame.outcomes.branches):
        return None
    frame.attempt.outcomes_of(frame)
    return Timer(frame.attempt, frame, when, callback, args, copy_context() if context is None else context)
