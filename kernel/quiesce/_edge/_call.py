"""The one path of every call: validate, hooks, journal, run."""

import math
from collections.abc import Mapping
from typing import Any

import anyio
import anyio.lowlevel
import msgspec

from .._mounts._hooks import Call, Hooks
from .._mounts._mount import Generation
from .._mounts._table import as_call_error, through_hooks
from .._mounts._tool import Handler, Tool
from .._storage._journal import outcome_of
from .._storage._runtime import logger
from .._storage._state import Writes
from .._values import _json
from .._values._errors import (
    CallError,
    InvalidInput,
    OutcomeUnknown,
    Parked,
    QuiesceError,
    detail_of,
    explain,
    locate,
    raised_at,
    suggest,
)
from .._values._event import Event
from .._values._fault import own_fault
from .._values._records import NULL, Entry, Problem
from .._values._trace import Trace, TracedCall, fingerprint
from ._attempt import Attempt
from ._drift import sketch
from ._flight import Running
from ._frame import Frame
from ._turn import Turn

MAX_CALL_DEPTH = 32
_NO_HOOKS = Hooks([])


class Calls:
    """Runs an attempt's handler, and each call that it makes, against one generation."""

    def __init__(self, attempt: Attempt, mounts: Generation, hooks: Hooks, *, traced: bool) -> None:
        self.attempt = attempt
        self.mounts = mounts
        self.hooks = hooks
        self.traced: dict[str, TracedCall] | None = {} if traced else None
        self._handlers_writes: Writes | None = None
        self._count = 0
        self._failure: str | None = None  # kept only for a trace

    async def handle(self, handler: Handler) -> msgspec.Raw:
        attempt = self.attempt
        turn = Turn(self, attempt.root, attempt.delivery.context)
        try:
            if not (self.hooks.around_turn and attempt.is_live) or attempt.delivery.undoes:
                return await self._handle(handler, turn)
            async with self.hooks.around("around_turn", turn=turn, resumed=bool(attempt.journal.entries)):
                return await self._handle(handler, turn)
        except Exception as error:
            self._failure = await self.hooks.run_redact_error(explain(error)) if self.traced is not None else None
            raise
        finally:
            attempt.replay.replace_undos()

    async def _handle(self, handler: Handler, turn: Turn) -> msgspec.Raw:
        attempt = self.attempt
        hooks = _NO_HOOKS if attempt.delivery.undoes else self.hooks  # the turn that it undoes has passed them
        # Each attempt gets its own copy, so a handler that changes the data does not change the next one's.
        event = _json.decode(_json.dumps(attempt.delivery.event), Event)
        if hooks.before_turn:
            event = await hooks.run_before_turn(turn, event)
        result: Any = await handler.run(turn, event)
        await attempt.flight.join(attempt.root, failed=False)
        if hooks.after_turn:
            result = await hooks.run_after_turn(turn, event, _json.copy(result, "the turn's result"))
            await attempt.flight.join(attempt.root, failed=False)
        if attempt.root.writes and self.hooks.before_edge and attempt.is_live:
            if self.traced is not None:  # a replay runs no such hook, so its trace must show nothing of one
                self._handlers_writes = {key: [*staged] for key, staged in attempt.root.writes.items()}
            await self.hooks.run_each("before_edge", turn=turn, keys=[*attempt.root.writes])
        return NULL if result is None else msgspec.Raw(_json.encode(result, "the turn's result"))

    async def call(
        self, parent: Frame, context: Mapping[str, Any], called: str | Tool, args: Mapping[str, Any], key: str | None
    ) -> msgspec.Raw:
        attempt = self.attempt
        name, tool = (called.name, called) if isinstance(called, Tool) else (called, self.mounts.tools.get(called))
        if key is None or tool is None or tool.kind == "tool":
            try:
                args = _json.copy_object(args, "the argument object")
            except InvalidInput as error:
                raise CallError(f'"{name}" was not called: {error}', code="invalid", retry=False) from None
        if key is None and tool and attempt.replay.unmatched:
            identity = attempt.replay.as_recorded(parent, name, args, tool.input_schema)
        else:
            identity = _json.canonical(args) if key is None else b"key " + key.encode()
        frame = parent.child(name, identity)
        frame.given = args
        await attempt.flight.admit(parent)
        with Running(attempt.flight, frame):
            self._count += 1
            if self._count % 32 == 0:  # calls that never wait must not starve other sessions
                await anyio.lowlevel.checkpoint()
            traced = None
            if self.traced is not None:
                kind, effect = (tool.kind, tool.effect) if tool else ("tool", "none")
                traced = self.traced[frame.id] = TracedCall(frame.id, parent.id, name, kind, effect, *fingerprint(args))
            if frame.id in attempt.journal.entries and (entry := await attempt.replay.answer(frame, args)):
                return outcome_of(entry)
            await attempt.go_live(frame, args, tool)
            if traced:
                traced.start = attempt.runtime.clock()
            try:
                entry, cause = await _LiveCall(self, frame, context, tool).run(dict(args))
            finally:
                if traced:
                    traced.end = attempt.runtime.clock()
            if traced and cause:
                traced.place = raised_at(cause)
            if key is not None and not entry.binding:
                attempt.journal.remember_arguments(entry, args)
            return outcome_of(entry, cause)

    def trace(self, began: float) -> Trace:
        attempt, delivery, session = self.attempt, self.attempt.delivery, self.attempt.session
        writes = self._handlers_writes or attempt.root.writes
        values = {key: cell.value.decode() if cell.value else None for key, cell in attempt.reads.cells.items()}
        stop = attempt.flight.stop
        waits = [*attempt.flight.waits.values()] if isinstance(stop, Parked) else []
        error = None if waits else locate(stop) if stop else self._failure
        return Trace(
            session.name, delivery.id, session.head.turns + 1, attempt.scope, began, attempt.runtime.clock(),
            delivery.options, delivery.context, [*(self.traced or {}).values()], [*attempt.journal.entries.values()],
            values, list(attempt.reads.listings), writes, attempt.root.events, error, waits,
        )  # fmt: skip


class _LiveCall:
    """A call that the journal could not answer."""

    def __init__(self, calls: Calls, frame: Frame, context: Mapping[str, Any], tool: Tool | None) -> None:
        self.calls = calls
        self.attempt = calls.attempt
        self.frame = frame
        self.turn = Turn(calls, frame, context)
        self.tool = tool
        self.entry = Entry(frame.id, frame.name, frame.path)
        self.started_once = False

    async def run(self, args: dict[str, Any]) -> tuple[Entry, BaseException | None]:
        attempt, frame = self.attempt, self.frame
        try:
            while True:
                result, error = await self._outcome(args)
                if attempt.replay.unmatched and frame.writes:
                    await attempt.replay.keep_order(frame, Entry(frame.id, "", writes=frame.writes))
                changed = frame.changed_by_siblings() if frame.seen else []
                can_run_again = self.entry.effect == "none" and not frame.counts  # no effect, and no call of its own
                if not (changed and can_run_again):
                    break
                frame.seen = {}
                frame.drop_staged()
            await self._finish(result, error, changed)
            if self.started_once:
                attempt.unreturned += 1
                await attempt.flight.from_ledger(frame, attempt.save())
                attempt.unreturned -= 1
            return self.entry, error
        finally:
            if self.started_once and frame.in_once:  # unless it ended in a pause
                attempt.flight.effect_saved()

    async def _outcome(self, args: dict[str, Any]) -> tuple[msgspec.Raw, BaseException | None]:
        earlier = self.attempt.journal.entries.get(self.frame.id)
        if earlier and not earlier.done and earlier.result != NULL:  # it had paused, so nothing is in doubt
            self.frame.note = bytes(earlier.result)
        elif earlier and earlier.effect != "none":
            self.entry.effect = "once" if self.tool and self.tool.effect == "once" else earlier.effect
        result, error = NULL, None
        try:
            if self.entry.effect == "once":
                result = await self._settle(args)
            else:
                call = self._as_call(args)
                result = await through_hooks(self.calls.hooks, self.turn, call, self._invoke, may_retry=self._may_retry)
        except BaseException as raised:
            error = own_fault(raised)
        if self.frame.children:
            await self.attempt.flight.join(self.frame, failed=error is not None)
        return result, error

    def _as_call(self, args: dict[str, Any]) -> Call:
        frame = self.frame
        if self.tool is None:
            hint = suggest(frame.name, self.calls.mounts.tools)
            raise CallError(f'no tool "{frame.name}" is mounted.{hint}', code="not_found", retry=False)
        if len(frame.path) > MAX_CALL_DEPTH:
            raise CallError(f'"{frame.name}" is more than {MAX_CALL_DEPTH} calls deep', retry=False)
        return Call(frame.id, frame.name, args, self.tool, frame.path[-1] if len(frame.path) > 1 else None)

    def _may_retry(self) -> bool:
        return self.entry.effect != "once"

    async def _settle(self, args: dict[str, Any]) -> msgspec.Raw:
        """A "once" call was interrupted. It cannot run again, but a hook may know how it went."""
        hooks, result = self.calls.hooks, None
        if self.tool and hooks.settle_call:
            frame = self.frame.child("settle_call()", b"")  # so that the tool's own calls never answer the hook's
            with Running(self.attempt.flight, frame):
                result = await hooks.run_settle_call(Turn(self.calls, frame, self.turn.context), self._as_call(args))
                await self.attempt.flight.join(frame, failed=False)
            self.frame.merge(frame.writes, frame)
        if result is None:
            raise self._unknown("was interrupted")
        return msgspec.Raw(_json.encode(result, f'the result of "{self.frame.name}"'))

    async def _invoke(self, call: Call, args: Any) -> Any:
        tool = call.tool
        if self.calls.traced and tool.unpredictable:  # another tool's final arguments may hold secrets
            self.calls.traced[call.id].args = fingerprint(call.args)[0]
        if not self.calls.hooks.around_call:
            return await self._run_in_slot(tool, args)
        async with self.calls.hooks.around("around_call", turn=self.turn, call=call):
            return await self._run_in_slot(tool, args)

    async def _run_in_slot(self, tool: Tool, args: Any) -> Any:
        if not getattr(tool.run, "in_thread", False):
            return await self._run_tool(tool, args)
        async with self.attempt.runtime.thread_for(tool.name):
            return await self._run_tool(tool, args)

    async def _run_tool(self, tool: Tool, args: Any) -> Any:
        self.frame.running = True
        if tool.effect != "none":
            started = Entry(self.frame.id, tool.name, self.frame.path, tool.effect, done=False)
            started.sketch = self.entry.sketch = sketch(self.frame.given) if tool.kind == "tool" else None
            started.time = self.attempt.runtime.clock()
            await self.attempt.start_effect(self.frame, started)
            self.entry.effect, self.started_once = tool.effect, tool.effect == "once"
            if self.started_once and anyio.current_effective_deadline() == -math.inf:
                self.attempt.journal.forget(self.frame.id)  # cancelled during the flush: it is known not to have begun
                await anyio.sleep_forever()
        if tool.timeout is None:
            return await tool.run(self.turn, args)
        with anyio.move_on_after(tool.timeout):
            return await tool.run(self.turn, args)
        late = f"took longer than {tool.timeout:g} s"
        raise self._unknown(late) if self.started_once else CallError(f'"{tool.name}" {late}', code="timeout")

    def _unknown(self, what: str) -> OutcomeUnknown:
        return OutcomeUnknown(f'"{self.frame.name}" {what}, outcome unknown: it may have happened, or may still happen')

    async def _finish(self, result: msgspec.Raw, error: BaseException | None, changed: list[str]) -> None:
        entry, frame, hooks = self.entry, self.frame, self.calls.hooks
        assert frame.parent
        # An effect cannot be taken back, so it conflicts only where it would lose an update.
        lost = changed
        if changed and entry.effect != "none":
            lost = [name for name in (*changed, *frame.parent.inserted(changed, frame.seen)) if frame.shadows(name)]
        if lost and not error:
            done = "" if entry.effect == "none" else " ran, but its writes were dropped: it"
            error = CallError(f'"{frame.name}"{done} read "{lost[0]}", which a parallel call changed', code="conflict")
        if frame.seen:
            entry.seen = {name: _json.digest(value) for name, value in frame.seen.items() if name not in changed}
        if error:
            failure = as_call_error(error, self._may_retry())
            shown = await hooks.run_show_error(error, str(failure))
            entry.error = Problem(shown, failure.code, failure.retry, await hooks.run_redact_error(detail_of(error)))
            if not isinstance(error, QuiesceError):
                logger.info('"%s" raised %s', frame.name, locate(error))
        else:
            entry.result = result
            if frame.writes or frame.log or frame.events or frame.deliveries:
                entry.writes, entry.log = frame.writes, tuple(frame.log)
                entry.events, entry.deliveries = tuple(frame.events), tuple(frame.deliveries)
                frame.parent.merge(entry.writes, entry)
                frame.drop_staged()  # an abandoned thread may still write to the frame
        entry.binding = entry.effect == "once" or (entry.effect != "none" and not error)
        self.attempt.replay.record(entry)
