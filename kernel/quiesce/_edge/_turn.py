"""The turn, as handlers, tools and hooks use it."""

import math
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import msgspec

from .._mounts._marked import call_by_function, call_by_name, handler_name
from .._mounts._mount import Generation
from .._storage._session import read_turns
from .._storage._state import check_key
from .._storage._state_protocol import State
from .._values import _json
from .._values._errors import Diverged, InvalidInput, suggest
from .._values._event import Event, check_subject, snapshot
from .._values._identity import identities
from .._values._records import ID, NOW, READ, UNDO, LogEntry, TurnRecord, Usage
from .._values._subject import Subject
from .._values._updates import Output
from . import _waits
from ._children import run_child
from ._frame import Frame
from ._low_level import LowLevel, checked_reason
from ._naming import name_observation, name_step
from ._performing import perform
from ._sending import Message, send
from ._state import TurnState

P = ParamSpec("P")
T = TypeVar("T")
D = TypeVar("D")


class Turn(LowLevel):
    """One handler run for one event. A tool or hook gets its own `Turn`, which stages in that call's frame."""

    def with_context(self, **values: Any) -> "Turn":
        """The same turn, with more in the `context` that its calls, their hooks and its children inherit."""
        return Turn(self._caller, self._frame, {**self.context, **values})

    @property
    def state(self) -> State:
        """The keys. A second read of one gives the same value, until the turn has waited."""
        return TurnState(self._attempt, self._frame)

    @property
    def id(self) -> str:
        return self._attempt.delivery.id

    @property
    def session(self) -> str:
        return self._attempt.session.name

    @property
    def scope(self) -> str | None:
        return self._attempt.scope

    @property
    def number(self) -> int:
        """The turn's place in its session, from 1."""
        return self._attempt.session.head.turns + 1

    @property
    def event(self) -> Event:
        return self._attempt.delivery.event

    @property
    def handler(self) -> str:
        return self._attempt.delivery.handler

    @property
    def options(self) -> Mapping[str, Any]:
        """The options of the trigger that started the turn."""
        return self._attempt.delivery.options

    @property
    def mounts(self) -> Generation:
        return self._caller.mounts

    @property
    def idempotency_key(self) -> str:
        """The id of this call: unique, and the same on every attempt."""
        return self._frame.id

    @property
    def usage(self) -> list[Usage]:
        """What the turn has consumed so far, over all its attempts."""
        return list(self._attempt.journal.usage)

    @property
    def divergence(self) -> Diverged | None:
        """Why the last attempt could not follow the journal. Unless acknowledged, that fails the turn."""
        return self._attempt.journal.divergence

    def acknowledge(self) -> None:
        """Accept the effects already performed and go on. One that is called again is still not repeated."""
        if self.divergence:
            self._attempt.replay.acknowledge()

    def now(self) -> float:
        """Seconds since the epoch. Each reading is journalled, so it is the same on every attempt."""
        attempt = self._attempt
        step = name_step(attempt, self._frame, "now", b"")
        entry = attempt.journal.entries.get(step.id)
        if entry is None:
            entry = step.entry(NOW, result=msgspec.Raw(_json.dumps(attempt.runtime.clock())))
        if not entry.binding:
            attempt.replay.record_unless_stopped(self._frame, entry)
        return float(_json.decode(entry.result))

    def new_id(self) -> str:
        """A unique id that is the same on every attempt."""
        attempt = self._attempt
        step = name_step(attempt, self._frame, "id", b"")
        if step.alias and step.id not in attempt.journal.entries:  # with one task, the count alone gives it again
            attempt.replay.observe(self._frame, step.entry(ID))
        return step.id

    @overload
    async def call(self, /, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None) -> Any: ...
    @overload
    async def call(
        self, /, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None, type: type[T]
    ) -> T: ...
    @overload
    async def call(self, tool: Callable[P, Awaitable[T]], /, *args: P.args, **keywords: P.kwargs) -> T: ...
    @overload
    async def call(self, tool: Callable[P, T], /, *args: P.args, **keywords: P.kwargs) -> T: ...
    async def call(self, /, *given: Any, **keywords: Any) -> Any:
        """Call a tool or raise `CallError`: `call(refund, order, euros=5)`, or `call("refund", {...})`.

        With the function, the result has the type that it declares. With a name it is plain data unless `type` is
        given, and a `key` names the call in the journal in place of its arguments.
        """
        read = call_by_function if given and callable(given[0]) else call_by_name
        name, args, key, type = read(*given, **keywords)
        result = await self._caller.call(self._frame, self.context, name, {} if args is None else args, key)
        return _json.decode(result, type, f'the result of "{name}"')

    def emit(self, subject: str | Subject[T], data: T | None = None) -> None:
        """Stage an event. It is published at the edge."""
        if isinstance(subject, Subject):
            subject = subject.name_for(data)
        self._attempt.flight.check_open(self._frame)
        self._frame.events.append(Event(check_subject(subject), snapshot(data)))

    def log(self, kind: str, data: Any) -> None:
        """Stage an entry of the session's log. It is kept even if the turn fails."""
        self._attempt.flight.check_open(self._frame)
        self._frame.log.append(
            LogEntry(_json.check_name(kind, "a kind"), msgspec.Raw(_json.encode(data, "a log entry")))
        )

    def output(self, kind: str, data: Any) -> None:
        """Show something to whoever follows the turn, at once. It is not stored."""
        parent = self._frame.parent
        if parent and parent.is_read_only:
            self._frame.refuse_to_act()  # its call fails as it ends. Code that only shows something expects no error.
            return
        attempt = self._attempt
        update = Output(attempt.delivery.id, _json.check_name(kind, "a kind"), data)
        attempt.broadcast.show(_json.encode(update, "the output"))

    def record_usage(self, **amounts: float) -> None:
        """Record what this call consumed. It counts even if the call or the turn fails, or runs again."""
        usage = _json.encode({"call": self._frame.name, "amounts": amounts}, "the usage")
        recorded = _json.decode(usage, Usage, "the usage")  # as it is read back
        self._attempt.journal.usage.append(recorded)
        if self._frame.parent and not self._frame.tool_entered:
            self._frame.usage += (recorded,)

    async def history(
        self, *, after: int = 0, before: int | None = None, limit: int | None = None, reverse: bool = False
    ) -> list[TurnRecord]:
        """The session's earlier turns between two `position`s: the first `limit`, or in `reverse` the last."""
        attempt = self._attempt
        if self._frame.outcomes is None:
            return await attempt.flight.from_ledger(self._frame, self._earlier_turns(after, before, limit, reverse))
        step = name_observation(attempt, self._frame, "history")

        async def read(frame: Frame) -> list[TurnRecord]:
            turns = await attempt.flight.from_ledger(frame, self._earlier_turns(after, before, limit, reverse))
            await attempt.take_turn(step)
            if step.id not in attempt.journal.entries:  # they never change, so only the moment is recorded
                attempt.replay.observe(self._frame, step.entry(READ))
            attempt.replay.match(step.id)
            return turns

        return await perform(attempt, step, "history", read, entry_name=None)

    async def _earlier_turns(
        self, after: int, before: int | None, limit: int | None, reverse: bool
    ) -> list[TurnRecord]:
        attempt = self._attempt
        while True:
            turns = await read_turns(attempt.runtime.ledger, self.session, after, before, limit, reverse)
            later = [record for record in turns if record.number > attempt.session.head.turns]  # a replay has some
            if not (later and reverse and limit):
                return [record for record in turns if record.number <= attempt.session.head.turns]
            before = later[-1].position

    async def send(
        self,
        subject: str | Subject[T],
        data: T | None = None,
        *,
        handler: str | Callable[..., Any] | None = None,
        session: str | None = None,
        reply_key: str | None = None,
        key: str | None = None,
        optional: bool = False,
    ) -> str:
        """Publish an event at once, exactly once and for good, and return its id.

        With a `handler` it skips routing and starts a child turn, in `session` or a new one. The child inherits the
        scope and the context, and its ending is stored under `reply_key`, which `wait` can wait for. The context's
        "origin" names the turn at the root of the family. A rerun that leaves out an `optional` send does not diverge.
        """
        if handler is None and (session or reply_key):
            raise InvalidInput("send() needs a handler to go with session or reply_key")
        if isinstance(subject, Subject):
            subject = subject.name_for(data)
        if callable(handler):
            handler = handler_name(handler)
        message = Message(check_subject(subject), data, handler, session, reply_key, key, optional)
        return await send(self._attempt, self._frame, self.context, message)

    @overload
    async def run(
        self,
        handler: Callable[Concatenate["Turn", Event[D], ...], Awaitable[T]],
        data: D,
        *,
        session: str | None = None,
    ) -> T: ...
    @overload
    async def run(
        self, handler: Callable[Concatenate[Event[D], ...], Awaitable[T]], data: D, *, session: str | None = None
    ) -> T: ...
    @overload
    async def run(
        self, handler: Callable[["Turn"], Awaitable[T]] | Callable[[], Awaitable[T]], *, session: str | None = None
    ) -> T: ...
    async def run(self, handler: Callable[..., Any], data: Any = None, *, session: str | None = None) -> Any:
        """Start a child turn, in `session` or a new one, and wait for its result. If it fails, raise `CallError`."""
        return await run_child(self, handler, data, session)

    async def wait(
        self, key: str, *, timeout: float | None = None, type: Any = Any, reason: tuple[str, str] = ("key", "")
    ) -> Any:
        """Return a key's committed value, parking the turn until it has one. Raises `TimeoutError` after `timeout`.

        `reason` is for whoever looks at the session: a kind, such as "approval", and which one.
        """
        check_timeout(timeout)
        value = await _waits.wait(self._attempt, self._frame, check_key(key), timeout, checked_reason(reason))
        return _json.decode(value, type, f'"{key}"')

    async def sleep(self, seconds: float | timedelta) -> None:
        """Park the turn for a time, which counts from the first attempt. Its session's later turns wait too."""
        await _waits.sleep(self._attempt, self._frame, seconds_to_sleep(seconds))

    @overload
    def undo(self, /, name: str, args: Mapping[str, Any] | None = None) -> None: ...
    @overload
    def undo(self, tool: Callable[P, Any], /, *args: P.args, **keywords: P.kwargs) -> None: ...
    def undo(self, /, *given: Any, **keywords: Any) -> None:
        """Register a call to make if the turn fails or is cancelled. Such calls run once each, the last one first."""
        if self._frame.is_read_only:
            raise self._frame.refuse_to_act()
        read = call_by_function if given and callable(given[0]) else call_by_name
        name, args, _, _ = read(*given, **keywords)
        attempt = self._attempt
        written = {"tool": _json.check_name(name, "the name of a tool"), "args": args or {}}
        args = _json.copy_object({} if args is None else args, "the argument object")
        attempt.flight.check_open(self._frame)
        calls = identities(written, {"tool": name, "args": args})
        step = name_step(attempt, self._frame, UNDO, attempt.replay.identity_of(self._frame, UNDO, calls, {}, None))
        if not attempt.replay.register(self._frame, step.entry(UNDO, result=msgspec.Raw(calls[0]))):
            return
        # A mistake shows now, and not on the day when the call is needed.
        tool = self.mounts.tools.get(name)
        if tool is None:
            raise InvalidInput(f'undo() names "{name}", and no such tool is mounted.{suggest(name, self.mounts.tools)}')
        try:
            tool.validate(args)
        except ValueError as error:
            raise InvalidInput(f'undo() has invalid arguments for "{name}": {error}') from None

    def version(self, change: str, latest: int = 1) -> int:
        """Which version of a change to the code this turn follows, the same on every attempt.

        It is `latest`, or the one that the turn first met here, or 0 if it had passed this point before the change.
        """
        check_latest(latest)
        return self._attempt.replay.version(self._frame, _json.check_name(change, "a change"), int(latest))


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not _is_seconds(timeout):
        raise InvalidInput(f"the timeout of wait() needs a number of seconds, not {timeout!r:.80}")
    return timeout


def seconds_to_sleep(seconds: float | timedelta) -> float:
    length = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
    if not _is_seconds(length):
        raise InvalidInput(f"sleep() needs a number of seconds or a timedelta, not {seconds!r:.80}")
    return length


def check_latest(latest: int) -> None:
    if not (isinstance(latest, int) and latest >= 1):
        raise InvalidInput(f"the latest version of a change must be 1 or more, not {latest!r:.80}")


def _is_seconds(length: object) -> bool:
    return isinstance(length, (int, float)) and not math.isnan(length)
