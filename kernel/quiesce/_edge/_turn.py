"""The turn, as handlers, tools and hooks use it."""

import math
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from itertools import islice
from typing import Any, Literal, Protocol, TypeVar, overload

import msgspec

from .._mounts._mount import Generation
from .._mounts._tool import Tool
from .._storage._ledger import Batch, enqueue
from .._storage._paging import check_span
from .._storage._session import read_turns
from .._storage._state import check_collection, check_key, fold
from .._triggers._router import deliver
from .._values import _json
from .._values._errors import Diverged, InvalidInput, suggest
from .._values._event import Event, check_subject, snapshot
from .._values._records import EVENTS, UNDO, Delivery, Entry, LogEntry, TurnRecord, Usage
from .._values._trigger import Trigger
from .._values._updates import Output
from . import _pausing, _waits
from ._attempt import Attempt
from ._drift import sketch
from ._flight import Running
from ._frame import Frame

T = TypeVar("T")
D = TypeVar("D")


class Caller(Protocol):
    """The call path. It makes the `Turn` that each tool gets, so a `Turn` knows only this much of it."""

    attempt: Attempt
    mounts: Generation

    async def call(
        self, parent: Frame, context: Mapping[str, Any], called: str | Tool, args: Mapping[str, Any], key: str | None
    ) -> msgspec.Raw: ...


class State:
    """The ledger's keys as a turn sees them: its own writes at once, and no one else's until its next attempt."""

    def __init__(self, attempt: Attempt, frame: Frame) -> None:
        self._attempt = attempt
        self._frame = frame

    @overload
    async def get(self, key: str, default: Any = None) -> Any: ...
    @overload
    async def get(self, key: str, *, type: type[T]) -> T | None: ...
    @overload
    async def get(self, key: str, default: D, *, type: type[T]) -> T | D: ...
    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        await self._attempt.flight.read(self._frame, check_key(key))
        value = self._frame.view(key)
        return default if value is None else _json.decode(value, type, f'"{key}"')

    async def scan(
        self,
        collection: str,
        *,
        type: Any = Any,
        after: str = "",
        before: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> dict[str, Any]:
        """The keys under `collection/`, in order. The turn conflicts if one is added, changed or deleted.

        It reads, and conflicts on, only those between the whole keys `after` and `before`, up to `limit`.
        """
        span = check_span(check_collection(collection), after, before, limit, reverse)
        found: dict[str, bytes] = {}
        while span.limit is None or span.limit > 0:
            await self._attempt.flight.read(self._frame, span.name)
            listing = self._frame.listing(span.name)
            for key in listing:
                self._frame.note_read(key)
            found |= listing
            if span.limit is None or (last := self._frame.reads.listings[span.name].last) is None:
                break
            span = span.past(last, span.limit - len(listing))  # its own deletes may have left the page short
        return {key: _json.decode(value, type, f'"{key}"') for key, value in islice(found.items(), limit)}

    def put(self, key: str, value: Any) -> None:
        self._stage(key, "put", value)

    def delete(self, key: str) -> None:
        self._stage(key, "delete", None)

    def add(self, key: str, amount: float = 1) -> None:
        """Add to a number, from 0. It reads nothing, so it never conflicts."""
        fold(key, _json.encode(amount), [("add", msgspec.Raw(b"0"))])
        self._stage(key, "add", amount)

    def append(self, key: str, item: Any) -> None:
        """Append to a list. It reads nothing, so it never conflicts."""
        self._stage(key, "append", item)

    def _stage(self, key: str, kind: Literal["put", "delete", "add", "append"], value: Any) -> None:
        self._attempt.flight.check_open(self._frame)
        write = kind, msgspec.Raw(_json.encode(value, f'the value of "{check_key(key)}"'))
        if kind in ("put", "delete"):
            self._frame.writes[key] = [write]
        else:
            self._frame.writes.setdefault(key, []).append(write)


class Turn:
    """One handler run for one event. A tool or hook gets its own `Turn`, which stages in that call's frame."""

    def __init__(self, caller: Caller, frame: Frame, context: Mapping[str, Any]) -> None:
        self._caller = caller
        self._attempt = caller.attempt
        self._frame = frame
        self.context = context

    def with_context(self, **values: Any) -> "Turn":
        """The same turn, with more in the `context` that its calls, their hooks and its children inherit."""
        return Turn(self._caller, self._frame, {**self.context, **values})

    @property
    def state(self) -> State:
        return State(self._attempt, self._frame)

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
        return self._attempt.tape.count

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
        frame = self._frame.child("now", b"")
        entry = self._attempt.journal.entries.get(frame.id)
        if entry is None:
            entry = Entry(frame.id, "now()", frame.path, result=msgspec.Raw(_json.dumps(self._attempt.runtime.clock())))
        if not entry.binding:
            self._attempt.replay.record(entry)
        return float(_json.decode(entry.result))

    def new_id(self) -> str:
        """A unique id that is the same on every attempt."""
        return self._frame.child("id", b"").id

    @overload
    async def call(self, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None) -> Any: ...
    @overload
    async def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None, type: type[T]
    ) -> T: ...
    async def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None, type: Any = Any
    ) -> Any:
        """Call a tool or raise `CallError`. A `key` names the call in the journal in place of its arguments."""
        result = await self._caller.call(self._frame, self.context, name, {} if args is None else args, key)
        return _json.decode(result, type, f'the result of "{name}"')

    async def invoke(self, tool: Tool, args: Mapping[str, Any], *, key: str | None = None, type: Any = Any) -> Any:
        """As `call`, for a tool that need not be mounted. It passes the same hooks and journal, under its name."""
        result = await self._caller.call(self._frame, self.context, tool, args, key)
        return _json.decode(result, type, f'the result of "{tool.name}"')

    def emit(self, subject: str, data: Any = None) -> None:
        """Stage an event. It is published at the edge."""
        self._attempt.flight.check_open(self._frame)
        self._frame.events.append(Event(check_subject(subject), snapshot(data)))

    def deliver(self, trigger: Trigger, event: Event | None = None) -> None:
        """Stage an event, by default the turn's own, for the inbox that a trigger names. It need not be mounted.

        An event without an id joins the chain as an emitted one does. One with an id passes unchanged, depth and all.
        """
        self._attempt.flight.check_open(self._frame)
        event = self.event if event is None else event
        check_subject(event.subject)
        _json.encode(event.data, "the event's data")
        trigger, event = _json.decode(_json.dumps((trigger, event)), tuple[Trigger, Event], "the delivery")
        deliver(Batch(), trigger, event, "")  # a template that does not fit fails here, and not at the edge
        self._frame.deliveries.append((trigger, event))

    def log(self, kind: str, data: Any) -> None:
        """Stage an entry of the session's log. It is kept even if the turn fails."""
        self._attempt.flight.check_open(self._frame)
        self._frame.log.append(
            LogEntry(_json.check_name(kind, "a kind"), msgspec.Raw(_json.encode(data, "a log entry")))
        )

    def output(self, kind: str, data: Any) -> None:
        """Show something to whoever follows the turn, at once. It is not stored."""
        update = _json.encode(Output(self.id, _json.check_name(kind, "a kind"), data), "the output")
        self._attempt.tape.show(update)

    def record_usage(self, **amounts: float) -> None:
        """Record what this call consumed. It counts even if the call or the turn fails, or runs again."""
        usage = _json.encode({"call": self._frame.name, "amounts": amounts}, "the usage")
        self._attempt.journal.usage.append(recorded := _json.decode(usage, Usage, "the usage"))  # as it is read back
        if self._frame.parent and not self._frame.running:
            self._frame.usage += (recorded,)

    async def history(
        self, *, after: int = 0, before: int | None = None, limit: int | None = None, reverse: bool = False
    ) -> list[TurnRecord]:
        """The session's earlier turns between two `position`s: the first `limit`, or in `reverse` the last."""
        attempt = self._attempt
        while True:
            reading = read_turns(attempt.runtime.ledger, self.session, after, before, limit, reverse)
            turns = await attempt.flight.from_ledger(self._frame, reading)
            later = [record for record in turns if record.number > attempt.session.head.turns]  # a replay has some
            if not (later and reverse and limit):
                return [record for record in turns if record.number <= attempt.session.head.turns]
            before = later[-1].position

    async def send(
        self,
        subject: str,
        data: Any = None,
        *,
        handler: str | None = None,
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
        attempt, data = self._attempt, snapshot(data)
        if handler is None and (session or reply_key):
            raise InvalidInput("send() needs a handler to go with session or reply_key")
        identity = [check_subject(subject), _json.decode(data), handler, session] if key is None else key
        frame = self._frame.child("send", _json.canonical(identity))
        await attempt.flight.admit(self._frame)
        with Running(attempt.flight, frame):
            if not await attempt.replay.answer(frame):
                await attempt.go_live(frame, subject)
                event = attempt.chained(Event(subject, data), frame.id)
                entry = Entry(frame.id, f"send({subject})", frame.path, "none" if optional else "idempotent")
                frame.given = _json.decode(data)
                entry.sketch = sketch(frame.given)
                if handler is None:
                    batch = Batch(appends=[(EVENTS, _json.dumps(event))])
                else:
                    child = _json.check_name(session or f"child-{frame.id}", "a session")
                    delivery = Delivery(frame.id, event, _json.check_name(handler, "a handler"), self.scope)
                    context = {"origin": {"session": self.session, "turn": self.id}, **self.context}
                    delivery.context = _json.copy_object(context, "the context")
                    delivery.reply_key = reply_key and check_key(reply_key)
                    delivery.priority = attempt.delivery.priority
                    batch = enqueue(Batch(), child, delivery)
                    entry.child = child, frame.id
                await attempt.start_effect(frame, entry, batch)
        return frame.id

    async def wait(
        self, key: str, *, timeout: float | None = None, type: Any = Any, reason: tuple[str, str] = ("key", "")
    ) -> Any:
        """Return a key's committed value, parking the turn until it has one. Raises `TimeoutError` after `timeout`.

        `reason` is for whoever looks at the session: a kind, such as "approval", and which one.
        """
        if timeout is not None and not _is_seconds(timeout):
            raise InvalidInput(f"the timeout of wait() needs a number of seconds, not {timeout!r:.80}")
        value = await _waits.wait(self._attempt, self._frame, check_key(key), timeout, _checked(reason))
        return _json.decode(value, type, f'"{key}"')

    async def sleep(self, seconds: float | timedelta) -> None:
        """Park the turn for a time, which counts from the first attempt. Its session's later turns wait too."""
        length = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not _is_seconds(length):
            raise InvalidInput(f"sleep() needs a number of seconds or a timedelta, not {seconds!r:.80}")
        await _waits.sleep(self._attempt, self._frame, length)

    async def hold(self, key: str, *, timeout: float, reason: tuple[str, str] = ("key", "")) -> None:
        """Give up the worker's slot until a key is set or `timeout` passes, and then run the turn again.

        Unlike a wait it is not journalled, binds nothing, and is no ending for whoever follows the turn. It returns
        only under a "once" call, which cannot be entered again: there it stays in place for the whole `timeout`.
        """
        await _waits.hold(self._attempt, self._frame, check_key(key), timeout, _checked(reason))

    def pause(self, note: Mapping[str, Any]) -> AbstractAsyncContextManager[None]:
        """A block in which a tool has nothing under way, so that even a "once" tool may wait.

        If the turn stops in it, the tool is entered again from the top, and finds the note in `paused`.
        """
        return _pausing.pause(self._attempt, self._frame, msgspec.Raw(_json.encode(dict(note), "the note")))

    @property
    def paused(self) -> dict[str, Any] | None:
        """The note of the pause that this call was in when its last attempt stopped, if it was in one."""
        note: dict[str, Any] | None = _json.decode(self._frame.note)
        return note

    def undo(self, name: str, args: Mapping[str, Any] | None = None) -> None:
        """Register a call to make if the turn fails or is cancelled. Such calls run once each, the last one first."""
        attempt, args = self._attempt, _json.copy_object({} if args is None else args, "the argument object")
        attempt.flight.check_open(self._frame)
        call = _json.canonical({"tool": _json.check_name(name, "the name of a tool"), "args": args})
        frame = self._frame.child("undo()", call)
        if not attempt.replay.register(Entry(frame.id, UNDO, frame.path, result=msgspec.Raw(call))):
            return
        # A mistake shows now, and not on the day when the call is needed.
        if (tool := self.mounts.tools.get(name)) is None:
            raise InvalidInput(f'undo() names "{name}", and no such tool is mounted.{suggest(name, self.mounts.tools)}')
        try:
            tool.validate(args)
        except ValueError as error:
            raise InvalidInput(f'undo() has invalid arguments for "{name}": {error}') from None

    def version(self, change: str, latest: int = 1) -> int:
        """Which version of a change to the code this turn follows, the same on every attempt.

        It is `latest`, or the one that the turn first met here, or 0 if it had passed this point before the change.
        """
        if not (isinstance(latest, int) and latest >= 1):
            raise InvalidInput(f"the latest version of a change must be 1 or more, not {latest!r:.80}")
        return self._attempt.replay.version(self._frame, _json.check_name(change, "a change"), int(latest))


def _is_seconds(length: object) -> bool:
    return isinstance(length, (int, float)) and not math.isnan(length)


def _checked(reason: tuple[str, str]) -> tuple[str, str]:
    checked: tuple[str, str] = _json.decode(_json.encode(reason, "the reason"), tuple[str, str], "the reason")
    return checked
