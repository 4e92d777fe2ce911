"""Timers. Each is a turn that waits, so it fires once on whichever worker is there, and costs nothing until then."""

from contextlib import suppress
from typing import Any

import msgspec

from quiesce import Event, Trigger, Turn, check_subject, handler, provide
from quiesce.contracts.control import Timers
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.names import TIMER


class _Timer(msgspec.Struct):
    id: str
    name: str
    at: float
    subject: str
    data: Any
    scope: str | None


def _current(turn: Turn, name: str) -> str:
    return f"{scope_prefix(turn.scope)}timers/set/{segment(name)}"


def _stopped(id: str) -> str:
    return f"timers/stopped/{id}"


class _Timers:
    async def set(self, turn: Turn, name: str, subject: str, data: Any = None, *, after: float) -> None:
        check_subject(subject)  # now, and not when it rings
        await self.cancel(turn, name)
        timer = _Timer(turn.new_id(), name, turn.now() + after, subject, data, turn.scope)
        turn.state.put(_current(turn, name), timer.id)
        scope = None if turn.scope is None else "{data.scope}"
        event = Event("timers.set", msgspec.to_builtins(timer))
        if after > 0:  # `max_depth` is for loops that never rest, so a real wait starts a new chain
            event = Event(event.subject, event.data, timer.id, turn.now(), turn.event.id, scope=turn.scope)
        turn.deliver(Trigger("timer", ">", TIMER, "timer-{data.id}", scope), event)

    async def cancel(self, turn: Turn, name: str) -> bool:
        id = await turn.state.get(_current(turn, name))
        if id is not None:
            turn.state.delete(_current(turn, name))
            turn.state.put(_stopped(id), True)
        return id is not None


@provide
def timers() -> Timers:
    return _Timers()


@handler(name=TIMER)
async def ring(turn: Turn, event: Event) -> None:
    timer = event.data_as(_Timer)
    with suppress(TimeoutError):
        await turn.wait(_stopped(timer.id), timeout=timer.at - turn.now(), reason=("time", f'the timer "{timer.name}"'))
    turn.state.delete(_stopped(timer.id))
    # The edge checks this read, so of a cancel and a ring that race, exactly one happens.
    if await turn.state.get(_current(turn, timer.name)) == timer.id:
        turn.state.delete(_current(turn, timer.name))
        turn.emit(timer.subject, timer.data)
