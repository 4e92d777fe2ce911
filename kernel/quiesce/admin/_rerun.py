"""Running a finished turn again from its trace, with no effects, to see where the code departs from it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from .._edge._attempt import Attempt
from .._edge._call import answer
from .._edge._frame import Frame
from .._edge._replay import replay as from_journal
from .._edge._turn import Turn
from .._kernel import Kernel
from .._mounts._mount import Generation
from .._mounts._tool import Tool
from .._storage._journal import Journal
from .._storage._ledger import Stored
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._storage._state import Cell, Listing
from .._values import _json
from .._values._errors import CallError, InvalidInput, Permanent, describe, locate, suggest
from .._values._event import Event
from .._values._records import Delivery, Entry, Head, TurnRecord
from .._values._trace import Trace, fingerprint


class Replayed(msgspec.Struct):
    """How a replay ended, the calls that it made, and each way in which it departed from the record."""

    result: Any = None
    error: str | None = None
    calls: list[str] = []
    departures: list[str] = []


@dataclass
class _Script:
    trace: Trace
    enter: Collection[str]
    outcome: Replayed = field(default_factory=Replayed)
    lost: bool = False  # it asked for something that the record cannot answer


class _ReplayedTurn(Turn):
    """Overrides every way in which a turn reaches beyond its own frames."""

    def __init__(self, attempt: Attempt, frame: Frame, context: Mapping[str, Any], script: _Script) -> None:
        super().__init__(attempt, frame, context)
        self._script = script

    def _at(self, frame: Frame) -> Turn:
        return _ReplayedTurn(self._attempt, frame, self.context, self._script)

    def with_context(self, **values: Any) -> Turn:
        return _ReplayedTurn(self._attempt, self._frame, {**self.context, **values}, self._script)

    def output(self, kind: str, data: Any) -> None:
        """Whoever follows the real session must see nothing of this."""

    async def history(self, *, after: int = 0) -> list[TurnRecord]:
        return [record for record in await super().history(after=after) if record.number < self.number]

    async def call(
        self, name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None, type: Any = Any
    ) -> Any:
        tool, script, given = self.mounts.tools.get(name), self._script, fingerprint(args or {})[0]
        plain = _json.decode(given)
        frame = self._frame.child(name, _json.canonical(plain) if key is None else b"key " + key.encode())
        script.outcome.calls.append(name)
        recorded = next((call for call in script.trace.calls if call.id == frame.id), None)
        if key is not None and recorded and recorded.digest not in (fingerprint(plain)[1], fingerprint(args or {})[1]):
            where = _difference(_json.decode(recorded.args), plain, "arguments")
            script.outcome.departures.append(f'the call to "{name}" has changed: {where}')
        if tool and name in script.enter:
            return _json.decode(await self._enter(frame, tool, plain), type)
        return _json.decode(answer(await self._recorded(frame, f'a call to "{name}" with {_short(plain)}')), type)

    async def _enter(self, frame: Frame, tool: Tool, args: dict[str, Any]) -> bytes:
        before = next((entry for entry in self._script.trace.journal if entry.id == frame.id), None)
        departures = self._script.outcome.departures
        if before is None:
            self._lose(f'a call to "{tool.name}" with {_short(args)}')
        with self._attempt.running(frame):
            try:
                result = _json.encode(await tool.run(self._at(frame), tool.validate(args)))
            except Exception as error:
                if before.error and before.error.message == describe(error):
                    answer(before, error)
                departures.append(f'"{tool.name}" raised {locate(error)}')
                raise CallError(describe(error)) from error
        self._frame.merge(frame.writes, frame)
        if where := _difference(_json.decode(before.result), _json.decode(result), "result"):
            departures.append(f'"{tool.name}" has changed: {where}')
        return result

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
        identity = [subject, _json.decode(_json.encode(data)), handler, session] if key is None else key
        frame = self._frame.child("send", _json.canonical(identity))
        return (await self._recorded(frame, f'a send to "{subject}"')).id

    async def wait(self, key: str, *, timeout: float | None = None, type: Any = Any) -> Any:
        entry = await self._recorded(self._frame.child("wait", key.encode()), f'a wait for "{key}"')
        if entry.error:
            raise TimeoutError(entry.error.message)
        return _json.decode(entry.result, type, f'"{key}"')

    async def _recorded(self, frame: Frame, what: str) -> Entry:
        with self._attempt.running(frame):
            entry = await from_journal(self._attempt, frame)
        return entry or self._lose(what)

    def _lose(self, what: str) -> NoReturn:
        self._script.lost = True
        self._script.outcome.departures.append(message := f"the record has no outcome for {what}")
        raise Permanent(message)


async def replay(kernel: Kernel, record: TurnRecord, trace: Trace, *, enter: Collection[str] = ()) -> Replayed:
    """Run a finished turn's handler against the trace of its last attempt. Nothing is stored or sent.

    Calls are answered from the trace, but for those to the tools in `enter`, which must have no effect.
    """
    runtime, generation = kernel._runtime, kernel.mounts
    if (handler := generation.handlers.get(record.handler)) is None:
        raise InvalidInput(f'the handler "{record.handler}" is not mounted: see `quiesce plugins`')
    for name in enter:
        if (tool := generation.tools.get(name)) is None:
            raise InvalidInput(f'no tool "{name}" is mounted.{suggest(name, generation.tools)}')
        if tool.effect != "none" or tool.kind != "tool":
            raise InvalidInput(f'"{name}" cannot be entered: only a tool with effect="none" can')
    attempt, script = _attempt(runtime, generation, record, trace, enter), _Script(trace, enter)
    turn, hooks = _ReplayedTurn(attempt, attempt.root, trace.context, script), generation._hooks
    outcome = script.outcome
    try:
        event = await hooks.run_before_turn(turn, record.event)
        result = await handler.run(turn, event)
        await attempt.settle(attempt.root, failed=False)
        result = await hooks.run_after_turn(turn, event, _json.decode(_json.encode(result)))
        outcome.result = _json.decode(_json.encode(result))
    except Exception as error:
        outcome.error = locate(error)
    finally:
        attempt.ended = True
    if not script.lost:
        outcome.departures += _departures(attempt, record, trace, outcome)
    return outcome


def _attempt(
    runtime: Runtime, generation: Generation, record: TurnRecord, trace: Trace, enter: Collection[str]
) -> Attempt:
    session = Session(runtime, trace.session)
    session.head = Head(0, record.number - 1, record.scope)
    delivery = Delivery(trace.turn, record.event, record.handler, record.scope, options=trace.options)
    entries = [msgspec.structs.replace(entry, binding=True) for entry in trace.journal if entry.name not in enter]
    attempt = Attempt(session, delivery, Journal(trace.turn, entries, []), generation)
    values = {key: value.encode() for key, value in trace.reads.items() if value}
    for key in trace.reads:
        cell = attempt.reads.cells[key] = Cell(Stored(None, 0))
        cell.value = values.get(key)
    for prefix in trace.scans:
        attempt.reads.listings[prefix] = Listing({k: v for k, v in values.items() if k.startswith(prefix)}, 0)
    return attempt


def _departures(attempt: Attempt, record: TurnRecord, trace: Trace, outcome: Replayed) -> list[str]:
    made = {call.id for call in trace.calls}
    left_out = [e.name for e in attempt.unmatched.values() if len(e.path) == 1 and (e.id in made or e.effect != "none")]
    found = [f'the recorded call to "{name}" was not made' for name in left_out]
    unread = sorted(attempt.reads.cells.keys() - trace.reads.keys())
    found += [f'"{key}" was not read in the record, so it was read as it is now' for key in unread]
    compared: dict[str, tuple[Any, Any]] = {"error": (record.error, outcome.error)}
    if record.status == "committed" and outcome.error is None:
        root = attempt.root
        events = _json.decode(_json.dumps(root.events), list[Event])  # as the trace's were read back
        compared |= {"result": (record.result, outcome.result), "writes": (trace.writes, root.writes)}
        compared |= {"events": (trace.events, events), "log": (record.log, root.log)}
    for name, pair in compared.items():
        before, now = _json.decode(_json.dumps(pair))
        if where := _difference(before, now, name):
            found.append(where)
    return found


def _difference(before: Any, now: Any, path: str) -> str | None:
    """The first place at which two JSON values differ."""
    if before == now:
        return None
    inside: list[tuple[Any, Any, Any]] = []
    if isinstance(before, dict) and isinstance(now, dict):
        inside = [(key, before.get(key), now.get(key)) for key in {**before, **now}]
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        inside = list(zip(range(len(now)), before, now, strict=True))
    for step, old, new in inside:
        if old != new:
            return _difference(old, new, f"{path}.{step}")
    return f"{path} was {_short(before)}, and is now {_short(now)}"


def _short(value: Any) -> str:
    text = _json.dumps(value).decode()
    return text if len(text) <= 200 else f"{text[:200]}..."
