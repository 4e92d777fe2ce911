"""The three ways to wait: for a key, for a time, and held back outside the journal."""

import math
from functools import partial

import anyio.lowlevel
import msgspec

from .._storage._state import Cell, read_cell
from .._values import _json
from .._values._errors import Permanent
from .._values._records import NULL, SLEEP, WAIT, Entry, Problem, Wait
from ._answering import answer
from ._attempt import Attempt
from ._flight import WaitEnd, Waiter
from ._frame import Frame
from ._naming import name_step
from ._performing import perform
from ._step import Step

Reason = tuple[str, str]  # a kind, such as "approval", and which one
_SAME_SLEEP = 2  # a sleep up to this many times as long as a recorded one is taken to be that one


async def wait(attempt: Attempt, parent: Frame, key: str, timeout: float | None, reason: Reason) -> msgspec.Raw:
    await _admit(attempt, parent)
    step = name_step(attempt, parent, "wait", key.encode())
    step.is_looking = True

    async def work(frame: Frame) -> Entry:
        entry = await answer(attempt, step, frame) or await _Wait(attempt, step, frame, WAIT).run(key, timeout, reason)
        if not entry.error:
            attempt.claims.add_wait(step, key, bytes(entry.result))
        return entry

    entry = await perform(attempt, step, "wait", work, entry_name=WAIT)
    if entry.error:
        raise TimeoutError(entry.error.message)
    return entry.result


async def sleep(attempt: Attempt, parent: Frame, seconds: float) -> None:
    await _admit(attempt, parent)
    step = name_step(attempt, parent, "sleep", repr(float(seconds)).encode())
    step.is_looking = True
    if not (step.rivals or step.id in attempt.journal.entries):
        _find_recorded_sleep(attempt, step, seconds)

    async def work(frame: Frame) -> None:
        key = f"sleeps/{frame.id}"  # setting it cuts the sleep short
        entry = await answer(attempt, step, frame)
        if entry is None:
            entry = await _Wait(attempt, step, frame, SLEEP).run(key, seconds, ("time", ""))
        if not entry.error:
            parent.writes[key] = [("delete", NULL)]
        elif seconds > 0:
            attempt.has_slept = True

    await perform(attempt, step, "sleep", work, entry_name=SLEEP)


async def hold(attempt: Attempt, parent: Frame, key: str, timeout: float, reason: Reason) -> None:
    if parent.is_read_only:
        raise parent.refuse_to_act()
    if parent.in_once:
        return await anyio.sleep(timeout)
    await attempt.flight.admit(parent)
    step = name_step(attempt, parent, "hold", b"")
    await perform(attempt, step, "hold", partial(_hold, attempt, step, key, timeout, reason), entry_name=None)


def end_of(wait: Wait, cell: Cell, now: float) -> WaitEnd | None:
    """How a wait that is under way has ended, if it has. A key that was set too late does not count."""
    if cell.value is not None:
        set_at = wait.since if cell.set_at is None else cell.set_at
        if wait.until is None or set_at <= wait.until:
            return WaitEnd(cell.value, min(set_at, now))
    elif wait.until is None or now < wait.until:
        return None
    return WaitEnd(None, min(wait.until, now))


async def _admit(attempt: Attempt, parent: Frame) -> None:
    if parent.is_read_only:
        raise parent.refuse_to_act()
    if parent.in_once:
        raise Permanent(
            'a "once" tool cannot wait, since it cannot be entered again: give it effect="none", or use turn.pause'
        )
    await attempt.flight.admit(parent)


def _find_recorded_sleep(attempt: Attempt, step: Step, seconds: float) -> None:
    """A sleep's length may be random, or have changed in a deploy. But a short one never stands for a long one."""
    rivals = []
    for entry in attempt.replay.unmatched_sleeps(step.parent):
        is_as_long = entry.seconds is not None and seconds <= _SAME_SLEEP * entry.seconds
        may_be_it = is_as_long or not entry.done or _precedes_an_effect(attempt, entry)
        if may_be_it and entry.id not in step.parent.taken_ids:
            if entry.branch == step.branch:
                step.id = entry.id
                step.parent.taken_ids.add(entry.id)
                return
            rivals.append(entry)
    step.rivals = tuple(rivals)


def _precedes_an_effect(attempt: Attempt, sleep: Entry) -> bool:
    """Then the turn has been through the sleep, whatever its length is now."""
    effects = attempt.replay.missing_effects.values()
    later = (effect for effect in effects if not effect.order or effect.order > sleep.order)
    return any(effect.branch.startswith(sleep.branch) for effect in later)


async def _hold(attempt: Attempt, step: Step, key: str, timeout: float, reason: Reason, frame: Frame) -> None:
    await attempt.begin(step, frame, key)
    attempt.note_held()
    attempt.replay.note_held(step.parent)
    now = attempt.runtime.clock()
    await _until_ended(attempt, frame, Waiter(Wait(key, *reason, now, now + timeout, held=True), is_stored=True))
    await attempt.take_turn(step)


async def _until_ended(attempt: Attempt, frame: Frame, waiter: Waiter) -> WaitEnd:
    """The attempt's `Watch` ends it, unless it first parks the turn."""
    flight = attempt.flight
    flight.waiters[frame] = waiter
    try:
        with flight.idle(frame):
            return await waiter.ended
    finally:
        if not flight.stop:
            del flight.waiters[frame]
            attempt.note_awake()
            flight.changed.fire()


class _Wait:
    """A wait or a sleep that the journal could not answer."""

    def __init__(self, attempt: Attempt, step: Step, frame: Frame, name: str) -> None:
        self._attempt = attempt
        self._step = step
        self._frame = frame
        self._name = name

    async def run(self, key: str, timeout: float | None, reason: Reason) -> Entry:
        attempt = self._attempt
        await attempt.begin(self._step, self._frame, key)
        now = attempt.runtime.clock()
        started = attempt.journal.entries.get(self._step.id)
        if started and started.abandoned and started.result == NULL:
            started = None  # it was given up before it began
        if started and started.binding:
            attempt.reads.bind()
        since = min(started.time or now, now) if started else now
        wait = Wait(key, *reason, since, self._deadline(started, timeout, now))
        await anyio.lowlevel.checkpoint()
        cell = await attempt.flight.from_ledger(self._frame, read_cell(attempt.runtime.ledger, key))

        is_stored = started is not None and started.binding
        if is_stored:
            end = end_of(wait, cell, now)
        elif cell.value is not None or (self._name == WAIT and timeout is not None and timeout <= 0):
            end = WaitEnd(cell.value, now)
        else:
            end = None
        if end is None:
            end = await self._wait(wait, timeout, started)
            is_stored = True
        return await self._finish(wait, timeout, end, binding=is_stored)

    def _deadline(self, started: Entry | None, timeout: float | None, now: float) -> float | None:
        whole = None if timeout is None or timeout == math.inf else now + timeout
        if started is None:
            return whole
        stored: float | None = _json.decode(started.result)
        if stored is None or whole is None:
            return stored
        if timeout and self._name == SLEEP and timeout > _SAME_SLEEP * self._length_of(started, stored):
            return min(started.time or now, now) + timeout
        return min(stored, whole)  # the clock may have been set back

    def _length_of(self, started: Entry, until: float) -> float:
        if started.seconds is not None:
            return started.seconds
        return until - self._attempt.journal.since.get(f"sleeps/{started.id}", -math.inf)

    async def _wait(self, wait: Wait, timeout: float | None, started: Entry | None) -> WaitEnd:
        until = msgspec.Raw(_json.dumps(wait.until))
        is_stored = started is not None and started.binding and not started.abandoned and started.result == until
        if not is_stored:
            entry = self._step.entry(self._name, done=False, result=until, time=wait.since)
            entry.seconds = self._seconds(timeout)
            self._attempt.replay.record(entry)
        if self._step.outcomes:
            self._step.outcomes.has_looked(self._step)
        return await _until_ended(self._attempt, self._frame, Waiter(wait, is_stored=is_stored))

    def _seconds(self, timeout: float | None) -> float | None:
        return timeout if self._name == SLEEP and timeout != math.inf else None

    async def _finish(self, wait: Wait, timeout: float | None, end: WaitEnd, *, binding: bool) -> Entry:
        attempt = self._attempt
        await attempt.take_turn(self._step, end.time)
        _json.decode(end.value or NULL, what=f'"{wait.key}"')  # the journal must hold nothing that cannot be read back
        entry = self._step.entry(self._name, binding=binding, result=msgspec.Raw(end.value or NULL), waited=True)
        entry.seconds = self._seconds(timeout)
        if end.value is None:
            entry.error = Problem(f'"{wait.key}" was not set in time', "timeout", False)
        attempt.replay.record(entry)
        attempt.note_wait_ended(self._step.parent)
        return entry
