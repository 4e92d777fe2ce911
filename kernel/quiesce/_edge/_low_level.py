"""The part of a turn that only plugins such as limits, triggers and connectors need."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol

import msgspec

from .._mounts._mount import Generation
from .._mounts._tool import Tool
from .._storage._ledger import Batch
from .._storage._state import check_key
from .._triggers._router import deliver
from .._values import _json
from .._values._errors import Denied
from .._values._event import Event, check_subject
from .._values._trigger import Trigger
from . import _pausing, _waits
from ._attempt import Attempt
from ._frame import Frame
from ._timers import awake_time


class Caller(Protocol):
    """The call path. It makes the `Turn` that each tool gets, so a `Turn` knows only this much of it."""

    attempt: Attempt
    mounts: Generation

    async def call(
        self, parent: Frame, context: Mapping[str, Any], called: str | Tool, args: Mapping[str, Any], key: str | None
    ) -> msgspec.Raw: ...


class LowLevel:
    """The members of `Turn` that a handler's author does not need."""

    def __init__(self, caller: Caller, frame: Frame, context: Mapping[str, Any]) -> None:
        self._caller = caller
        self._attempt = caller.attempt
        self._frame = frame
        self.context = context

    @property
    def staged(self) -> bool:
        """Whether this call, or one that it made, has staged a write, an event or a delivery."""
        return bool(self._frame.writes or self._frame.events or self._frame.deliveries)

    @property
    def in_thread(self) -> bool:
        """Whether this call's plain `def` is running. It runs on after a cancel or a time-out has ended the call."""
        return self._frame.in_thread

    @property
    def shown(self) -> int:
        """How many updates this attempt has shown. A call that the journal answers shows none."""
        return self._attempt.broadcast.count

    async def invoke(self, tool: Tool, args: Mapping[str, Any], *, key: str | None = None, type: Any = Any) -> Any:
        """As `call`, for a tool that need not be mounted. It passes the same hooks and journal, under its name."""
        result = await self._caller.call(self._frame, self.context, tool, args, key)
        return _json.decode(result, type, f'the result of "{tool.name}"')

    def deliver(self, trigger: Trigger, event: Event | None = None) -> None:
        """Stage an event, by default the turn's own, for the inbox that a trigger names. It need not be mounted.

        An event without an id joins the chain as an emitted one does. One with an id passes unchanged, depth and all.
        """
        self._attempt.flight.check_open(self._frame)
        event = self._attempt.delivery.event if event is None else event
        check_subject(event.subject)
        _json.encode(event.data, "the event's data")
        trigger, event = _json.decode(_json.dumps((trigger, event)), tuple[Trigger, Event], "the delivery")
        deliver(Batch(), trigger, event, "")  # a template that does not fit fails here, and not at the edge
        self._frame.deliveries.append((trigger, event))

    async def hold(self, key: str, *, timeout: float, reason: tuple[str, str] = ("key", "")) -> None:
        """Give up the worker's slot until a key is set or `timeout` passes. Then the turn runs again, or this returns.

        Unlike a wait it is not journalled, binds nothing, and is no ending for whoever follows the turn. Call it in a
        loop that looks at the condition again. Under a "once" call it stays in place for the whole `timeout`.
        """
        await _waits.hold(self._attempt, self._frame, check_key(key), timeout, checked_reason(reason))

    def pause(self, note: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        """A block in which a tool has nothing under way, so that even a "once" tool may wait.

        If the turn stops in it, the tool is entered again from the top, and finds the note in `paused`.
        """
        return _pausing.pause(self._attempt, self._frame, msgspec.Raw(_json.encode(dict(note), "the note")))

    @property
    def paused(self) -> dict[str, Any] | None:
        """The note of the pause that this call was in when its last attempt stopped, if it was in one."""
        note: dict[str, Any] | None = _json.decode(self._frame.note or b"null")
        return note

    def park_with_calls(self) -> None:
        """Let the turn park once its calls all wait, even if other tasks of this handler or tool seem to be at work.

        It is for running a framework whose tasks wait for each other in ways that the kernel cannot follow. Those tasks
        are cancelled, and start again when the turn resumes. One that sleeps still keeps the turn awake.
        """
        self._frame.parks_with_its_calls = True

    def only_read(self) -> None:
        """From now on, each call that this handler or tool makes either changes nothing or fails with `Denied`.

        It fails if it, or a call below it, would start an effect, send, wait, be held, register an undo, stage a write
        or an event, show output, or run an `unpredictable` tool.
        """
        self._frame.is_read_only = True

    def keep_calls(self, label: str) -> None:
        """From now on, each call of this tool's that changes something goes in the turn's `kept_calls`, with its
        arguments and outcome, however this tool or the turn ends. So those must hold no secret."""
        self._frame.keeps_calls_as = _json.decode(_json.encode(label, "the label"), str, "the label")

    def refuse_to_act(self) -> Denied:
        """The error to raise in a call under `only_read`, in place of a change that the kernel would not see.

        The call then fails even if its tool catches the error.
        """
        return self._frame.refuse_to_act()

    def awake_time(self) -> AbstractContextManager[None]:
        """A block whose time-outs limit work, and not waiting: time for which the turn is parked does not count."""
        return awake_time(self._frame)


def checked_reason(reason: tuple[str, str]) -> tuple[str, str]:
    checked: tuple[str, str] = _json.decode(_json.encode(reason, "the reason"), tuple[str, str], "the reason")
    return checked
