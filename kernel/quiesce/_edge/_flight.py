"""The calls that an attempt has in flight: so when the turn is quiescent, and how it is stopped."""

import math
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import anyio
import msgspec

from .._storage._waking import Signal, task_owner
from .._values._errors import Cancelled, Conflict, Diverged, Fenced, Interrupted, LedgerError, QuiesceError
from .._values._records import Status, Wait
from ._frame import Frame

T = TypeVar("T")

_BEFORE_DIVERGING = 1.0  # how long a rerun must be quiet to show that it leaves a call out


class Flight:
    def __init__(self, root: Frame) -> None:
        self.stop: Exception | None = None  # why the handler is being stopped
        self.changed = Signal()
        self.live: dict[Frame, None] = {root: None}
        self.waits: dict[Frame, Wait] = {}
        self.interruption: tuple[Exception, Container[str]] | None = None
        self._ended = False
        self._ledger_operations = 0
        self._holds = 0
        self._unsaved_effects = 0

    # Stopping

    def halt(self, reason: Exception, *, now: bool = False) -> None:
        """Stop the handler: at once, or else as soon as that would leave no effect's outcome unknown."""
        final = isinstance(self.stop, (Fenced, Cancelled))
        if self.stop is None or (now and not final):
            self.stop = reason
        if now or not self._unsaved_effects:
            for frame in self.live:
                frame.cancel_scope.cancel()

    def interrupt(self, reason: Exception, replaced: Container[str]) -> bool:
        """Halt as soon as the only effects in flight are those of `replaced` tools. True if that is now."""
        spared = any(frame.has_effect and frame.name not in replaced for frame in self.live)
        self.interruption = (reason, replaced) if spared else None
        if not spared:
            self.halt(reason, now=True)
        return not spared

    async def abandon(self, frame: Frame, reason: Exception) -> NoReturn:
        self.halt(reason, now=frame.in_once or isinstance(reason, Fenced))
        with Running(self, frame.child("", b"")):
            self.halt(reason)  # now that this frame is live, it reaches tasks that no task group owns
            await anyio.sleep_forever()
        raise AssertionError("only a cancel ends that sleep")

    def end(self) -> None:
        self._ended = True

    def check_open(self, frame: Frame) -> None:
        if self._ended or frame not in self.live:
            raise QuiesceError("this turn has ended: use a Turn only until its handler, tool or hook returns")

    async def admit(self, frame: Frame) -> None:
        """Let a frame start something new, unless the attempt is over."""
        self.check_open(frame)
        if self.stop and not frame.in_once:
            await self.abandon(frame, self.stop)

    def effect_unsaved(self) -> None:
        self._unsaved_effects += 1

    def effect_saved(self) -> None:
        self._unsaved_effects -= 1
        if self.stop:
            self.halt(self.stop)

    # Waiting

    async def join(self, frame: Frame, *, failed: bool) -> None:
        """Wait for calls that a frame left running, as `asyncio.gather` does after an error."""
        if failed:
            leads_to_once = {above for each in self.live if each.in_once for above in each.lineage()}
            for other in self.live:
                if frame.id in other.path and other not in leads_to_once:
                    other.cancel_scope.cancel()
        while frame.children:
            await self.changed.next.wait()

    async def from_ledger(self, frame: Frame, operation: Awaitable[T]) -> T:
        """Await the ledger. Its failures stop the attempt, and never look like the handler's own."""
        self._ledger_operations += 1
        owned = task_owner.set(None)  # a task that the driver starts is not the turn's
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

    async def read(self, frame: Frame, name: str, *, checked: bool = True) -> None:
        self.check_open(frame)
        if not any(above.shadows(name) for above in frame.lineage()):
            await self.from_ledger(frame, frame.reads.load(name, checked))
        frame.note_read(name)

    async def hold(self, frame: Frame, ready: Callable[[], bool], patience: float = _BEFORE_DIVERGING) -> bool:
        """Wait for the rest of the turn to make something true. False if it falls quiet first."""
        if ready():
            return True
        self._holds += 1
        try:
            with self.idle(frame):
                while not ready():
                    if not await self.changed.next.wait(patience if self._quiet() else math.inf):
                        return False
            return True
        finally:
            self._holds -= 1
            self.changed.fire()

    def may_park(self) -> bool:
        return self._quiet() and not self._holds

    def note_waits(self, status: Status, since: Mapping[str, float]) -> Status:
        """A turn that is only held does not count as waiting: it needs nothing from outside, and goes on by itself."""
        waits = self.waits.values()
        status.waits = [msgspec.structs.replace(wait, since=since.get(wait.key, wait.since)) for wait in waits]
        status.waiting = [] if all(wait.held for wait in waits) else sorted({wait.key for wait in waits})
        status.noted_at = max((wait.since for wait in waits if wait.until is not None), default=0.0)
        status.resume_at = min((wait.until for wait in waits if wait.until is not None), default=None)
        return status

    def _quiet(self) -> bool:
        return not self._ledger_operations and all(frame.children for frame in self.live)

    @contextmanager
    def idle(self, frame: Frame) -> Iterator[None]:
        frame.children += 1
        self.changed.fire()
        try:
            yield
        finally:
            frame.children -= 1


class Running:
    """The time for which a call is in flight."""

    __slots__ = ("_flight", "_frame", "_owned")

    def __init__(self, flight: Flight, frame: Frame) -> None:
        self._flight, self._frame = flight, frame

    def __enter__(self) -> None:
        flight, frame = self._flight, self._frame
        assert frame.parent
        frame.cancel_scope.__enter__()
        frame.parent.children += 1
        flight.live[frame] = None
        self._owned = task_owner.set(frame)
        flight.changed.fire()

    def __exit__(self, *error: Any) -> None:
        flight, frame = self._flight, self._frame
        assert frame.parent
        frame.parent.children -= 1
        del flight.live[frame]
        task_owner.reset(self._owned)
        if flight.interruption:
            flight.interrupt(*flight.interruption)
        flight.changed.fire()
        if frame.cancel_scope.__exit__(*error):
            raise anyio.get_cancelled_exc_class()  # the caller is a loose task, which no outer cancel reaches
