"""The calls and waits that an attempt has in flight: so when the turn is quiescent, and how it is stopped."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

import anyio
import msgspec

from .._storage._waking import Signal, task_owner
from .._values._errors import Cancelled, Conflict, Diverged, Fenced, Interrupted, LedgerError, Parked, QuiesceError
from .._values._records import Wait
from ._branches import Task
from ._frame import Frame

T = TypeVar("T")

PATIENCE = 30.0  # for a task that is at work outside the journal, when a rerun cannot go on without it


class WaitEnd(NamedTuple):
    value: bytes | None  # None if the time ran out
    time: float


class Waiter:
    """A wait that is under way."""

    def __init__(self, wait: Wait, *, is_stored: bool) -> None:
        self.wait = wait
        self.is_stored = is_stored  # it may end only then, since a rerun must see again what came before it
        self.ended: asyncio.Future[WaitEnd] = asyncio.get_running_loop().create_future()

    def follow_clock(self, now: float) -> None:
        """If the clock has been set back, the wait starts again."""
        wait = self.wait
        if now < wait.since:
            until = None if wait.until is None else now + wait.until - wait.since
            self.wait = msgspec.structs.replace(wait, since=now, until=until)


class Straggler:
    """A call that waits for the rest of a rerun to catch up with it."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.is_given_up = False


class Flight:
    def __init__(self, root: Frame) -> None:
        self.stop: Exception | None = None  # why the handler is being stopped
        self.live: dict[Frame, None] = {root: None}
        self.waiters: dict[Frame, Waiter] = {}
        self.stragglers: list[Straggler] = []
        self.resting: set[Task] = set()  # the tasks that wait for the kernel
        self.interruption: tuple[Exception, Container[str]] | None = None
        self.changed = Signal()
        self.needs_watching = Signal()
        self.is_watched = False  # so each stir is a change
        self.stirs = 0  # how often its code has been given something to do
        self.is_frozen = False  # the turn is parked, and kept in memory
        self.open_contexts = 0  # that hooks have put around it or its calls, and that may hold permits
        self._ended = False
        self._ledger_operations = 0
        self._unsaved_effects: list[Frame] = []

    @property
    def waits(self) -> list[Wait]:
        return [waiter.wait for waiter in self.waiters.values()]

    def stir(self) -> None:
        self.stirs += 1
        if self.is_watched:
            self.changed.fire()

    # Calls

    def enter(self, frame: Frame) -> None:
        assert frame.parent
        frame.parent.children += 1
        self.live[frame] = None
        self.changed.fire()

    def leave(self, frame: Frame) -> None:
        assert frame.parent
        frame.parent.children -= 1
        del self.live[frame]
        if self.interruption:
            self.interrupt(*self.interruption)
        self.changed.fire()

    def check_open(self, frame: Frame) -> None:
        if frame.was_cancelled and task_owner.get() is frame:
            raise asyncio.CancelledError  # a loose task that it left behind has done nothing wrong
        if self._ended or frame not in self.live:
            raise QuiesceError("this turn has ended: use a Turn only until its handler, tool or hook returns")

    async def admit(self, frame: Frame) -> None:
        """Let a frame start something new, unless the attempt is over."""
        self.check_open(frame)
        if self.is_frozen:
            self.halt(Parked())
        if self.stop and not frame.in_once:
            await self.abandon(frame, self.stop)

    async def from_ledger(self, frame: Frame, operation: Awaitable[T]) -> T:
        """Await the ledger. Its failures stop the attempt, and never look like the handler's own."""
        self._ledger_operations += 1
        owned = task_owner.set(None)  # a task or a timer that the driver starts is not the turn's
        try:
            return await operation
        except (Cancelled, Conflict, Fenced, Diverged) as error:
            reason: Exception = error
        except LedgerError as error:
            reason = Interrupted(str(error))
        finally:
            task_owner.reset(owned)
            self._ledger_operations -= 1
            self.changed.fire()
        await self.abandon(frame, reason)

    # Stopping

    def halt(self, reason: Exception, *, now: bool = False) -> None:
        """Stop the handler: at once, or else as soon as that would leave no effect's outcome unknown."""
        is_final = isinstance(self.stop, (Fenced, Cancelled))
        if self.stop is None or (now and not is_final):
            self.stop = reason
        self.is_frozen = False
        if now or not self._unsaved_effects:
            for frame in self.live:
                frame.cancel_scope.cancel()
        else:
            self._stop_bystanders()
        for frame in self.live:
            if frame.outcomes:
                frame.outcomes.stir()
        self.changed.fire()

    def _stop_bystanders(self) -> None:
        """Unwind the calls beside those effects. One may hold a permit or a lock that an effect needs in order to end.

        Their callers learn nothing of it: see `until_caller_stops`.
        """
        spared = {above for frame in self._unsaved_effects for above in frame.lineage()}
        for frame in self.live:
            if not frame.in_once and any(each.is_apart and each not in spared for each in frame.lineage()):
                frame.cancel_scope.cancel()

    async def until_caller_stops(self, frame: Frame) -> None:
        """A cancel that reached the caller sooner could make it give up the effect that the stop waits for."""
        assert frame.parent
        with self.rest():
            while self._unsaved_effects and not frame.parent.is_cancelled():
                await self.changed.next.wait()

    def interrupt(self, reason: Exception, replaced: Container[str]) -> bool:
        """Halt as soon as the only effects in flight are those of `replaced` tools. True if that is now."""
        if any(frame.has_effect and frame.name not in replaced for frame in self.live):
            self.interruption = reason, replaced
            return False
        self.interruption = None
        self.halt(reason, now=True)
        return True

    async def abandon(self, frame: Frame, reason: Exception) -> NoReturn:
        self.halt(reason, now=frame.in_once or isinstance(reason, Fenced))
        with Running(self, Frame("", "", frame)):
            self.halt(reason)  # now that this frame is live, it reaches tasks that no task group owns
            await anyio.sleep_forever()
        raise AssertionError("only a cancel ends that sleep")

    def end(self) -> None:
        self._ended = True

    def effect_unsaved(self, frame: Frame) -> None:
        self._unsaved_effects.append(frame)

    def effect_saved(self, frame: Frame) -> None:
        self._unsaved_effects.remove(frame)
        if self.stop:
            self.halt(self.stop)

    # Waiting

    async def join(self, frame: Frame, *, failed: bool) -> None:
        """Wait for calls that a frame left running, as `asyncio.gather` does after an error."""
        while True:
            if frame.outcomes:
                with self.rest():
                    await frame.outcomes.until_quiet()  # a loose task may be about to make a call
            if not frame.children:
                return
            if failed:
                self._cancel_calls_of(frame)
            while frame.children:
                with self.rest():
                    await self.changed.next.wait()
            if failed:
                return

    def _cancel_calls_of(self, frame: Frame) -> None:
        leads_to_once = {above for each in self.live if each.in_once for above in each.lineage()}
        for other in self.live:
            if frame.id in other.path and other not in leads_to_once:
                other.cancel_scope.cancel()

    async def until(self, frame: Frame, is_ready: Callable[[], bool], patience: float = PATIENCE) -> bool:
        """Wait for the rest of the turn to make something true. False if it comes to rest first."""
        if is_ready():
            return True
        straggler = Straggler(patience)
        self.stragglers.append(straggler)
        try:
            with self.idle(frame):
                while not is_ready():
                    if straggler.is_given_up:
                        return False
                    await self.changed.next.wait(math.inf)
            return True
        finally:
            self.stragglers.remove(straggler)
            self.changed.fire()

    def is_quiet(self) -> bool:
        """Whether every frame waits for another. Their other tasks may still be at work."""
        return not self._ledger_operations and all(frame.children for frame in reversed(self.live))

    def tasks(self) -> dict[Task, None]:
        found = dict.fromkeys(self.resting)
        for frame in self.live:
            if frame.outcomes:
                frame.outcomes.branches.prune()  # or what an ended task holds would seem to be held from outside
                found.update(dict.fromkeys(frame.outcomes.branches))
            elif frame.task:
                found[frame.task] = None
        return found

    def tasks_at_rest(self) -> set[Task]:
        """Those that wait for the kernel, or for a plain `def` tool that does."""
        return self.resting | {frame.task for frame in self.live if frame.task and frame.in_thread and frame.children}

    @contextmanager
    def inside_contexts(self, count: int) -> Iterator[None]:
        self.open_contexts += count
        try:
            yield
        finally:
            self.open_contexts -= count

    @contextmanager
    def rest(self) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self.resting.add(task)
        try:
            yield
        finally:
            self.resting.discard(task)

    @contextmanager
    def idle(self, frame: Frame) -> Iterator[None]:
        """The frame can go no further by itself."""
        frame.children += 1
        self.changed.fire()
        self.needs_watching.fire()
        try:
            with self.rest():
                yield
        finally:
            frame.children -= 1


class Inside:
    """The time for which the current task runs a frame's code."""

    __slots__ = ("_frame", "_owned")

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def __enter__(self) -> None:
        frame = self._frame
        frame.cancel_scope.__enter__()
        frame.task = asyncio.current_task(frame.loop)
        self._owned = task_owner.set(frame)

    def __exit__(self, *error: Any) -> None:
        frame = self._frame
        task_owner.reset(self._owned)
        frame.task = None
        frame.attempt = None
        frame.was_cancelled = error[0] is asyncio.CancelledError
        if frame.outcomes:
            frame.outcomes.close()
        if frame.cancel_scope.__exit__(*error):
            raise asyncio.CancelledError  # its caller may be a loose task, which no outer cancel reaches


class Running(Inside):
    """The time for which a call is in flight, in the task of its caller."""

    __slots__ = ("_flight",)

    def __init__(self, flight: Flight, frame: Frame) -> None:
        self._flight = flight
        self._frame = frame

    def __enter__(self) -> None:
        self._flight.enter(self._frame)
        Inside.__enter__(self)  # `super()` costs as much as the rest

    def __exit__(self, *error: Any) -> None:
        self._flight.leave(self._frame)
        Inside.__exit__(self, *error)
