"""When a turn that waits may be parked: once no call is at work, and none of its own tasks either.

The kernel sees calls, and not the code between them. For that code it looks at what each of the turn's tasks awaits.
"""

import asyncio
import gc
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextvars import Context
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from .._storage._inbox import still_waiting
from .._storage._runtime import logger
from .._storage._waking import POLL, task_owner
from .._values._errors import Parked
from .._values._records import Status, Wait
from ._attempt import Attempt
from ._flight import Flight
from ._frame import Frame

_TICK = 0.01  # turns look on the same beat, so that one survey of the tasks serves them all
_TELL_AFTER = 5.0
_LIBRARY = re.compile(r"(asyncio|anyio|contextlib)\b")
_ON_OTHER_TASKS = re.compile(
    r"Event|Lock|Semaphore|Condition|Barrier|CapacityLimiter|_ContextManagerMixin|Queue|MemoryObject|TaskGroup"
    r"|TaskHandle|as_completed|_AsCompleted|sleep_forever"
)
_WRAPPERS = ("_AsyncGenerator", "wait_for", "TaskHandle._run_coro")  # what counts is the call inside them
_surveys: dict[asyncio.AbstractEventLoop, dict[object, list[str]]] = {}


async def park_on(attempt: Attempt, frame: Frame, wait: Wait) -> NoReturn:
    flight = attempt.flight
    flight.waits[frame] = wait
    try:
        with flight.idle(frame):
            await _until_all_wait(attempt, frame)
        await flight.abandon(frame, Parked())
    finally:
        if not flight.stop:  # the handler gave up this wait, and goes on
            del flight.waits[frame]
            flight.changed.fire()


async def _until_all_wait(attempt: Attempt, frame: Frame) -> None:
    flight, runtime, loop = attempt.flight, attempt.runtime, attempt.runtime.loop
    began, told = loop.time(), False
    while True:
        if not flight.may_park() or next(iter(flight.waits)) is not frame:  # the first wait looks on behalf of all
            await flight.changed.next.wait()
            continue
        pause = min(2 * _TICK + (loop.time() - began) / 4, POLL)
        next_beat = math.ceil((loop.time() + pause) / _TICK) * _TICK
        if await flight.changed.next.wait(next_beat - loop.time()):
            continue
        if not (places := _places_at_work(flight)):
            if await flight.changed.next.wait(0):  # a task that has just ended wakes others on the loop's next round
                continue
            if not (places := _places_at_work(flight)):
                return
        # It cannot park yet. But to go on from a wait it must run again, and its deadline must not fail it.
        status = flight.note_waits(Status(), {}).with_holds()
        names = attempt.session.name, status.waiting[0], places[0]
        if loop.time() + 2 * POLL > attempt.root.cancel_scope.deadline:
            logger.warning(
                'session "%s" waits for "%s", and its deadline parks it, with its task at %s at work', *names
            )
            return
        if not told and loop.time() - began > _TELL_AFTER:
            logger.warning('session "%s" waits for "%s", and cannot be parked while its task at %s is at work', *names)
            told = True
        if not await flight.from_ledger(frame, still_waiting(runtime.ledger, status, runtime.clock())):
            return


def _places_at_work(flight: Flight) -> list[str]:
    survey = _survey(asyncio.get_running_loop())
    return [place for frame in flight.live for place in survey.get(frame, ())]


def _survey(loop: asyncio.AbstractEventLoop) -> dict[object, list[str]]:
    """Where tasks are at work, by the frame that they run in or were started from."""
    if loop not in _surveys:
        found = _surveys[loop] = defaultdict(list)
        loop.call_soon(_surveys.pop, loop)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            if (owner := _context_of(task).get(task_owner)) and (place := _at_work(task)):
                found[owner].append(place)
    return _surveys[loop]


def _context_of(task: asyncio.Task[Any]) -> Context:
    """Python 3.11 has no `get_context`. A task written in Python, as nest_asyncio's are, has an attribute."""
    held = [getattr(task, "_context", None), *gc.get_referents(task)]
    return next(each for each in held if isinstance(each, Context))


def _at_work(task: asyncio.Task[Any]) -> str | None:
    """Where a task is, unless it only waits for another: by awaiting it, or through a lock, an event or a queue."""
    if task.get_name().startswith("idle"):  # its author's word for it
        return None
    frames = list(_frames(task.get_coro()))
    in_library = list(takewhile(lambda frame: _LIBRARY.match(_module_of(frame)), frames[::-1]))[::-1]
    own = frames[: len(frames) - len(in_library)] or frames
    if len(own) > 1 and own[-1].f_code.co_qualname == "Latch.wait" and "._edge." in _module_of(own[-2]):
        return None  # it is in a wait of the turn, or waits for the turn's calls
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is not None and not awaited.done() and _waits_for_tasks(awaited, in_library):
        return None
    if own and own[-1].f_code.co_qualname.endswith(".in_thread"):
        return None  # a plain `def` tool with a call in flight is held by that call
    return f"{Path(own[-1].f_code.co_filename).name}:{own[-1].f_lineno}" if own else "its start"


def _waits_for_tasks(awaited: asyncio.Future[Any], in_library: list[FrameType]) -> bool:
    """`in_library` are the frames of asyncio and anyio that the task's own code has called, outermost first."""
    names = [frame.f_code.co_qualname for frame in in_library]
    called = next((name for name in names if not name.startswith(_WRAPPERS)), "")
    if _ON_OTHER_TASKS.match(called):
        return True
    if names[-1:] == ["_wait"]:  # of `asyncio.wait`
        return all(map(_stands_for_tasks, in_library[-1].f_locals["fs"]))
    return _stands_for_tasks(in_library[-1].f_locals["fut"] if names[-1:] == ["wait_for"] else awaited)


def _stands_for_tasks(future: asyncio.Future[Any]) -> bool:
    """Whether it is a task, or a `gather` or `shield` of tasks. Any other future stands for work, such as I/O."""
    if future.done() or hasattr(future, "get_coro"):
        return True
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "") == "shield.<locals>._outer_done_callback":
            return _stands_for_tasks(inspect.getclosurevars(callback).nonlocals["inner"])
    return hasattr(future, "_children") and all(map(_stands_for_tasks, future._children))  # noqa: SLF001


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _frames(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None and not isinstance(awaitable, asyncio.Future):
        if frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
            yield frame
            awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
        else:  # the step of an async generator shows only the collector what it belongs to
            awaitable = next((each for each in gc.get_referents(awaitable) if hasattr(each, "ag_frame")), None)
