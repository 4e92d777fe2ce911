"""The three ways to wait: for a key, for a time, and held back outside the journal."""

import math

import anyio.lowlevel
import msgspec

from .._storage._state import read_cell
from .._values import _json
from .._values._errors import Permanent
from .._values._records import NULL, SLEEP, WAIT, Entry, Problem, Wait
from ._attempt import Attempt
from ._flight import Running
from ._frame import Frame
from ._parking import park_on

Reason = tuple[str, str]  # a kind, such as "approval", and which one


async def _admit(attempt: Attempt, parent: Frame) -> None:
    if parent.in_once:
        raise Permanent(
            'a "once" tool cannot wait, since it cannot be entered again: give it effect="none", or use turn.pause'
        )
    await attempt.flight.admit(parent)


async def wait(attempt: Attempt, parent: Frame, key: str, timeout: float | None, reason: Reason) -> msgspec.Raw:
    frame = parent.child("wait", key.encode())
    await _admit(attempt, parent)
    with Running(attempt.flight, frame):
        entry = await attempt.replay.answer(frame) or await _wait(attempt, frame, WAIT, key, timeout, reason)
    if entry.error:
        raise TimeoutError(entry.error.message)
    return entry.result


async def sleep(attempt: Attempt, parent: Frame, seconds: float) -> None:
    frame = parent.child("sleep", repr(float(seconds)).encode())
    await _admit(attempt, parent)
    with Running(attempt.flight, frame):
        await attempt.replay.adopt(frame, SLEEP)  # its length may be random, or have changed in a deploy
        key = f"sleeps/{frame.id}"  # setting it cuts the sleep short
        entry = await attempt.replay.answer(frame) or await _wait(attempt, frame, SLEEP, key, seconds, ("time", ""))
    if not entry.error:
        parent.writes[key] = [("delete", NULL)]


async def hold(attempt: Attempt, parent: Frame, key: str, timeout: float, reason: Reason) -> None:
    if parent.in_once:
        return await anyio.sleep(timeout)
    await attempt.flight.admit(parent)
    with Running(attempt.flight, frame := parent.child("hold", b"")):
        await attempt.go_live(frame, key)
        now = attempt.runtime.clock()
        await park_on(attempt, frame, Wait(key, *reason, now, now + timeout, held=True))


async def _wait(attempt: Attempt, frame: Frame, name: str, key: str, timeout: float | None, reason: Reason) -> Entry:
    now = attempt.runtime.clock()
    await attempt.go_live(frame, key)
    until = None if timeout is None or timeout == math.inf else now + timeout
    if started := attempt.journal.entries.get(frame.id):
        stored = _json.decode(started.result)
        until = min(stored, until) if stored and until else stored  # the clock may have been set back
        attempt.reads.bind()
    await anyio.lowlevel.checkpoint()
    value = (await attempt.flight.from_ledger(frame, read_cell(attempt.runtime.ledger, key))).value
    if value is None and (until is None or now < until):
        attempt.replay.record(Entry(frame.id, name, frame.path, done=False, result=msgspec.Raw(_json.dumps(until))))
        await park_on(attempt, frame, Wait(key, *reason, now, until))
    _json.decode(value or NULL, what=f'"{key}"')  # the journal must hold nothing that cannot be read back
    late = Problem(f'"{key}" was not set in time', "timeout", False) if value is None else None
    entry = Entry(frame.id, name, frame.path, binding=bool(started), result=msgspec.Raw(value or NULL), error=late)
    attempt.replay.record(entry)
    return entry
