"""Running a finished turn again from its trace, with no effects, to see where the code departs from it."""

import copy
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import msgspec

from .._edge._attempt import Attempt
from .._edge._call import Calls
from .._edge._drift import short
from .._edge._frame import Frame
from .._edge._run import Run
from .._kernel import Kernel, core_of
from .._mounts._tool import Tool
from .._storage._bus import Bus
from .._storage._journal import Journal
from .._storage._ledger import Stored
from .._storage._paging import span_named
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._storage._state import Cell, Listing
from .._values import _json
from .._values._errors import CallError, InvalidInput, Permanent, locate, suggest
from .._values._event import Event
from .._values._records import Delivery, Head, TurnRecord
from .._values._trace import Trace, fingerprint


class Replayed(msgspec.Struct):
    """How a replay ended, the calls that it made, and each way in which it departed from the record."""

    result: Any = None
    error: str | None = None
    calls: list[str] = []
    departures: list[str] = []


class _Rerun(Attempt):
    """An attempt whose journal and reads are the trace's. Only the tools in `enter` may run."""

    def __init__(self, runtime: Runtime, record: TurnRecord, trace: Trace, enter: Collection[str]) -> None:
        unseen = copy.copy(runtime)  # whoever follows the real session must see nothing of this
        unseen.bus = cast(Bus, SimpleNamespace(publish=lambda topic, payload: None))
        session = Session(unseen, trace.session)
        session.head = Head(0, record.number - 1, record.scope)
        delivery = Delivery(trace.turn, record.event, record.handler, record.scope, None, trace.options, trace.context)
        entries = [msgspec.structs.replace(entry, binding=True) for entry in trace.journal if entry.name not in enter]
        super().__init__(session, delivery, Journal(trace.turn, entries))
        self.is_live = False
        self.entered = {entry.id: entry for entry in trace.journal if entry.name in enter}
        self.unanswered: list[str] = []
        values = {key: value.encode() for key, value in trace.reads.items() if value}
        for key in trace.reads:
            cell = self.reads.cells[key] = Cell(Stored(None, 0))
            cell.value = values.get(key)
        for name in trace.scans:
            span = span_named(name)
            self.reads.listings[name] = Listing(span, {key: values[key] for key in span.cut(sorted(values))}, 0)

    async def go_live(self, frame: Frame, given: object, tool: Tool | None = None) -> None:
        if frame.id in self.entered:
            return
        if isinstance(given, str) and frame.name == "send":
            what = f'a send to "{given}"'
        elif isinstance(given, str):
            what = f'a wait for "{given}"'
        else:
            what = f'a call to "{frame.name}" with {short(fingerprint(cast(Mapping[str, Any], given))[0])}'
        message = f"the record has no outcome for {what}"
        self.unanswered.append(message)
        raise Permanent(message)


class _RerunCalls(Calls):
    """Remembers where each error was raised, which the journal does not."""

    @cached_property
    def places(self) -> dict[str, str]:
        return {}

    async def call(
        self, parent: Frame, context: Mapping[str, Any], called: str | Tool, args: Mapping[str, Any], key: str | None
    ) -> msgspec.Raw:
        try:
            return await super().call(parent, context, called, args, key)
        except CallError as error:
            self.places.setdefault(str(error), locate(error.__cause__ or error))
            raise


async def replay(kernel: Kernel, record: TurnRecord, trace: Trace, *, enter: Collection[str] = ()) -> Replayed:
    """Run a finished turn's handler against the trace of its last attempt. Nothing is stored or sent.

    Calls are answered from the trace, but for those to the tools in `enter`, which must have no effect.
    """
    core = core_of(kernel)
    generation = core.host.table.generation
    hooks = core.host.table.hooks
    handler = generation.handlers.get(record.handler)
    if handler is None:
        raise InvalidInput(f'the handler "{record.handler}" is not mounted: see `quiesce plugins`')
    for name in enter:
        tool = generation.tools.get(name)
        if tool is None:
            raise InvalidInput(f'no tool "{name}" is mounted.{suggest(name, generation.tools)}')
        if tool.effect != "none" or tool.kind != "tool":
            raise InvalidInput(f'"{name}" cannot be entered: only a tool with effect="none" can')
    attempt = _Rerun(core.runtime, record, trace, enter)
    outcome = Replayed()
    calls = _RerunCalls(attempt, generation, hooks.without_call_hooks(generation.hooked), traced=True)
    ended = await Run(calls, handler, handler.deadline or core.runtime.settings.deadline).until_stopped()
    if isinstance(ended, BaseException):
        outcome.error = locate(ended)
        if await hooks.run_show_error(ended, outcome.error) == record.error:  # the record holds what its caller saw
            record = msgspec.structs.replace(record, error=outcome.error)
    else:
        outcome.result = _json.decode(ended)
    outcome.calls = [call.name for call in (calls.traced or {}).values()]
    outcome.departures = [*_changed_calls(attempt, calls, trace), *attempt.unanswered]
    if not attempt.unanswered:
        outcome.departures += _departures(attempt, record, trace, outcome)
    return outcome


def _changed_calls(attempt: _Rerun, calls: _RerunCalls, trace: Trace) -> Iterator[str]:
    recorded = {call.id: call for call in trace.calls}
    for call in (calls.traced or {}).values():
        # Only a call with a key keeps its id when its arguments change.
        earlier = recorded.get(call.id)
        if earlier and earlier.digest != call.digest:
            args = _json.decode(call.args)
            if earlier.digest != fingerprint(args)[1]:
                where = _difference(_json.decode(earlier.args), args, "arguments")
                yield f'the call to "{call.name}" has changed: {where}'
        before = attempt.entered.get(call.id)
        now = attempt.journal.entries.get(call.id)
        if not before or not now:
            continue
        if not now.error:
            where = _difference(_json.decode(before.result), _json.decode(now.result), "result")
            if where:
                yield f'"{call.name}" has changed: {where}'
        elif not before.error or before.error.message != now.error.message:
            yield f'"{call.name}" raised {calls.places.get(now.error.message, now.error.message)}'


def _departures(attempt: Attempt, record: TurnRecord, trace: Trace, outcome: Replayed) -> list[str]:
    made = {call.id for call in trace.calls}
    unmatched = attempt.replay.unmatched.values()
    left_out = [e.name for e in unmatched if len(e.path) == 1 and (e.id in made or e.effect != "none")]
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
        where = _difference(before, now, name)
        if where:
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
    return f"{path} was {short(before)}, and is now {short(now)}"
