"""Doing the work of a step, so that its caller sees the outcome in its turn.

While a frame has one task there is no order to keep, and the work is simply awaited. Otherwise it runs in a task of its
own, and the caller awaits one future. So the caller behaves the same, under a cancel too, whether the outcome comes
from a slow tool or from the journal.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any, TypeVar

import anyio

from .._storage._waking import task_owner
from ._attempt import Attempt
from ._branches import FIRST
from ._flight import Inside, Running
from ._frame import Frame
from ._step import Step

T = TypeVar("T")
Work = Callable[[Frame], Awaitable[T]]


class Uncancellable(asyncio.Future[None]):
    """A task that awaits one, and is cancelled, learns of it only when the future is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


async def perform(attempt: Attempt, step: Step, name: str, work: Work[T], *, entry_name: str | None) -> T:
    """`work` gets a new frame. It calls `attempt.begin` before anything new, and `attempt.take_turn` at its end.

    If the caller gives the step up between those two, that is journalled under `entry_name`.
    """
    flight = attempt.flight
    frame = Frame(step.id, name, step.parent)
    if step.outcomes is None:
        if step.rivals:
            _adopt_rival(attempt, step, frame)
        with Running(flight, frame):
            try:
                return await work(frame)
            finally:
                attempt.note_ended(frame)

    frame.branch = step.branch
    frame.is_apart = True
    if step.branch != FIRST:
        step.parent.has_parallel_calls = True
    step.delivered = attempt.runtime.loop.create_future()
    step.outcomes.add(step)
    flight.enter(frame)
    context = copy_context()
    context.run(task_owner.set, frame)
    task = asyncio.Task(_work_apart(attempt, step, frame, work, entry_name), context=context)
    with flight.rest():
        try:
            await step.delivered
        except asyncio.CancelledError:
            if not task.done():
                step.give_up()
                step.delivered = Uncancellable()
                with anyio.CancelScope(shield=True):
                    await step.delivered
            raise
    result, error = task.result()
    if error:
        raise error
    return result  # type: ignore[no-any-return]


async def _work_apart(
    attempt: Attempt, step: Step, frame: Frame, work: Work[Any], entry_name: str | None
) -> tuple[Any, BaseException | None]:
    assert step.outcomes
    try:
        try:
            with Inside(frame):
                if step.rivals:
                    await step.outcomes.until_rivals_are_settled(step)
                    _adopt_rival(attempt, step, frame)
                return await work(frame), None
        except asyncio.CancelledError:
            if attempt.flight.stop:
                await attempt.flight.until_caller_stops(frame)
            elif step.at_work:
                await _note_given_up(attempt, step, entry_name)
            raise
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return None, error
    finally:
        attempt.note_ended(frame)
        attempt.flight.leave(frame)
        if not step.delivered.done():
            step.delivered.set_result(None)
        step.outcomes.remove(step)


async def _note_given_up(attempt: Attempt, step: Step, entry_name: str | None) -> None:
    attempt.replay.match(step.id, with_children=True)
    await attempt.take_turn(step)
    if entry_name:
        attempt.replay.note_given_up(step, entry_name)
        attempt.note_wait_ended(step.parent)  # a poll may end its wait with a time-out


def _adopt_rival(attempt: Attempt, step: Step, frame: Frame) -> None:
    """Let the step stand for the first of its rival entries that no other step has claimed."""
    parent = step.parent
    for entry in step.rivals:
        if entry.id in attempt.replay.unmatched and entry.id not in parent.taken_ids:
            attempt.rename(step, entry.id)
            frame.id = entry.id
            return
