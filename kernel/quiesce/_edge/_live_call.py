"""A call that the journal could not answer: its hooks, the flush before its effect, its tool, and its entry."""

import math
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel
import msgspec

from .._mounts._failures import TookTooLong, as_call_error, is_certain, message_for, retries_after
from .._mounts._hooks import Call
from .._mounts._table import through_hooks
from .._mounts._tool import Tool
from .._storage._journal import is_of_a_call
from .._storage._runtime import logger
from .._values import _json
from .._values._errors import (
    CallError,
    OutcomeUnknown,
    QuiesceError,
    detail_of,
    leaves,
    locate,
    storable,
    suggest,
    worth_retrying,
)
from .._values._fault import own_fault
from .._values._records import NULL, Effect, Entry, Problem
from .._values._trace import fingerprint
from ._drift import sketch
from ._flight import Running
from ._frame import Frame
from ._keeping import has_staged, kept_call
from ._naming import name_step
from ._step import Step
from ._timers import awake_time, unrecorded_sleep
from ._turn import Turn

if TYPE_CHECKING:
    from ._call import Calls

MAX_CALL_DEPTH = 32


class LiveCall:
    def __init__(self, calls: "Calls", step: Step, frame: Frame, context: Mapping[str, Any], tool: Tool | None) -> None:
        self._calls = calls
        self._attempt = calls.attempt
        self._step = step
        self._frame = frame
        self._turn = Turn(calls, frame, context)
        self._tool = tool
        self._effect: Effect = "none"  # that it has started, in this attempt or an earlier one
        self._started: Entry | None = None  # in this attempt
        self._has_started_once = False  # and that effect is "once"
        self._is_in_doubt = False  # it may have acted, so no failure of it is certain
        self._error_data: Any = None  # of the tool's own exception, which a hook may replace
        self._kept = None if step.parent.keeps_calls_as is None else kept_call(step.parent, tool, frame.given)

    async def run(self, args: dict[str, Any]) -> tuple[Entry, BaseException | None]:
        attempt = self._attempt
        frame = self._frame
        try:
            while True:
                result, error = await self._outcome(args)
                problem = await self._problem(error) if error else None
                await attempt.take_turn(self._step)
                changed = frame.changed_by_siblings() if frame.seen else []
                can_run_again = self._effect == "none" and not frame.has_steps  # it made no call of its own either
                if not (changed and can_run_again):
                    break
                frame.start_over()
                attempt.claims.drop(frame)
                attempt.pass_turn(self._step)
                await attempt.begin(self._step, frame, args, self._tool)
            entry = self._record(result, problem, changed)
            if self._has_started_once:
                attempt.unreturned += 1
                # Nothing rests on the result until the next effect, wait or edge, each of which waits for the disk.
                await attempt.flight.from_ledger(frame, attempt.save(durable=False))
                attempt.unreturned -= 1
            return entry, error
        finally:
            if self._has_started_once and frame.in_once:  # unless it ended in a pause
                attempt.flight.effect_saved(frame)

    async def _outcome(self, args: dict[str, Any]) -> tuple[msgspec.Raw, BaseException | None]:
        frame = self._frame
        earlier = self._attempt.journal.entries.get(frame.id)
        if earlier and not earlier.done and earlier.result != NULL:  # it had paused, so nothing is in doubt
            frame.note = bytes(earlier.result)
        elif earlier and earlier.effect != "none":
            self._effect = "once" if self._tool and self._tool.effect == "once" else earlier.effect
            self._is_in_doubt = self._effect == "idempotent" and earlier.time > 0  # it began, and never ended
        result = NULL
        error = None
        try:
            if self._effect == "once":
                result = await self._settle(args)
            else:
                call = self._as_call(args)
                result = await through_hooks(
                    self._calls.hooks, self._turn, call, self._invoke, as_failure=self._as_failure
                )
        except BaseException as raised:
            error = own_fault(raised)
        if frame.children or frame.has_parallel_calls:
            await self._attempt.flight.join(frame, failed=error is not None)
        if self._step.parent.is_read_only and (frame.tried_to_act or self._turn.staged):
            error = frame.refuse_to_act()
        return result, error

    def _as_call(self, args: dict[str, Any]) -> Call:
        frame = self._frame
        if self._tool is None:
            hint = suggest(frame.name, self._calls.mounts.tools)
            raise CallError(f'no tool "{frame.name}" is mounted.{hint}', code="not_found", retry=False)
        if frame.is_read_only and (self._tool.effect != "none" or self._tool.unpredictable):  # before any hook acts
            raise frame.refuse_to_act()
        if len(frame.path) > MAX_CALL_DEPTH:
            raise CallError(f'"{frame.name}" is more than {MAX_CALL_DEPTH} calls deep', retry=False)
        return Call(frame.id, frame.name, args, self._tool, frame.path[-1] if len(frame.path) > 1 else None)

    def _as_failure(self, error: BaseException) -> CallError:
        if self._frame.is_rolled_back:
            return as_call_error(error, "none")
        return as_call_error(error, self._effect, in_doubt=self._is_in_doubt)

    async def _settle(self, args: dict[str, Any]) -> msgspec.Raw:
        """A "once" call was interrupted. It cannot run again, but a hook may know how it went."""
        attempt = self._attempt
        hooks = self._calls.hooks
        result = None
        if self._tool and hooks.settle_call:
            # In a frame of its own, so that the tool's own calls never answer the hook's.
            frame = Frame(name_step(attempt, self._frame, "settle_call()", b"").id, "settle_call()", self._frame)
            with Running(attempt.flight, frame):
                result = await hooks.run_settle_call(Turn(self._calls, frame, self._turn.context), self._as_call(args))
                await attempt.flight.join(frame, failed=False)
            self._frame.merge(frame.writes, frame)
        if result is None:
            raise OutcomeUnknown(f'"{self._frame.name}" was interrupted')
        return msgspec.Raw(_json.encode(result, f'the result of "{self._frame.name}"'))

    # Running the tool

    def _invoke(self, call: Call, args: Any) -> Awaitable[Any]:
        calls = self._calls
        tool = call.tool
        if calls.traced and tool.unpredictable:  # another tool's final arguments may hold secrets
            calls.traced[call.id].args = fingerprint(call.args)[0]
        if calls.hooks.around_call:
            return self._run_in_contexts(call, args)
        return self._run_in_slot(tool, args)

    async def _run_in_contexts(self, call: Call, args: Any) -> Any:
        async with self._calls.hooks.around("around_call", turn=self._turn, call=call) as entered:
            with self._attempt.flight.inside_contexts(entered):
                return await self._run_in_slot(call.tool, args)

    def _run_in_slot(self, tool: Tool, args: Any) -> Awaitable[Any]:
        if getattr(tool.run, "in_thread", False):
            return self._run_in_thread(tool, args)
        return self._run_with_retries(tool, args)

    async def _run_in_thread(self, tool: Tool, args: Any) -> Any:
        async with self._attempt.runtime.thread_for(tool.name):
            return await self._run_with_retries(tool, args)

    async def _run_with_retries(self, tool: Tool, args: Any) -> Any:
        frame = self._frame
        frame.tool_entered = True
        frame.waited_in_a_hook = frame.has_waited
        if tool.effect != "none":
            await self._start_effect(tool)
        if tool.effect == "once":
            return await self._try(tool, args)
        start = frame.mark()
        failures = 0
        while True:
            was_in_doubt = self._is_in_doubt
            try:
                return await self._try(tool, args)
            except Exception as error:
                failures += 1
                # After a try in doubt, "busy" or "unreachable" says nothing of what that try did.
                is_final = is_certain(error) and not (was_in_doubt and worth_retrying(error))
                if is_final or failures > retries_after(tool, error) or frame.has_parallel_calls:
                    raise
                logger.info('"%s" will be tried again, after %s', frame.name, locate(error))
                await unrecorded_sleep(self._attempt.runtime.backoff(failures))
                if frame.in_thread:  # it timed out and still runs, so two tries would write to one frame
                    raise
            frame.go_back_to(start)  # the calls that it has made are answered from the journal

    async def _try(self, tool: Tool, args: Any) -> Any:
        """Notes whether the tool may have acted. That holds even if a hook rewords or withholds its outcome."""
        try:
            if tool.timeout is None:
                result = await tool.run(self._turn, args)
            else:
                result = await self._run_in_time(tool, args, tool.timeout)
        except Exception as error:
            if tool.describe_error:
                self._error_data = tool.describe_error(error)
            # That a call of its own has failed says nothing of what it did before that call.
            if self._frame.is_rolled_back:
                self._is_in_doubt = False
            elif not is_certain(error) or any(map(is_of_a_call, leaves(error))):
                self._is_in_doubt |= tool.effect != "none" or (tool.kind == "tool" and self._has_acted_below())
            raise
        self._is_in_doubt |= tool.effect != "none"
        return result

    def _has_acted_below(self) -> bool:
        if not self._frame.step_counts:
            return False
        below = [entry for entry in self._attempt.journal.effects() if self._frame.id in entry.path]
        return any(entry.error is None or entry.error.code == OutcomeUnknown.code for entry in below)

    async def _start_effect(self, tool: Tool) -> None:
        attempt = self._attempt
        started = self._step.entry(tool.name, effect=tool.effect, done=False, line=self._step.line())
        started.time = attempt.runtime.clock()
        if tool.kind == "tool":
            started.sketch = sketch(self._frame.given)
            started.kept = self._kept
        await attempt.start_effect(self._frame, started)
        self._effect = tool.effect
        self._started = started
        self._has_started_once = tool.effect == "once"
        if tool.effect == "once" and anyio.current_effective_deadline() == -math.inf:
            attempt.journal.forget(self._frame.id)  # cancelled during the flush: it is known not to have begun
            await anyio.sleep_forever()

    async def _run_in_time(self, tool: Tool, args: Any, timeout: float) -> Any:
        limit = anyio.CancelScope()
        with limit:
            with awake_time(self._frame):
                limit.deadline = self._attempt.runtime.loop.time() + timeout
            return await tool.run(self._turn, args)
        raise TookTooLong(f'"{tool.name}" took longer than {timeout:g} s')

    # Its entry

    async def _problem(self, error: BaseException) -> Problem:
        hooks = self._calls.hooks
        failure = self._as_failure(error)
        shown = message_for(failure, await hooks.run_show_error(error, str(failure)))
        if not isinstance(error, QuiesceError):
            logger.info('"%s" raised %s', self._frame.name, locate(error))
        detail = await hooks.run_redact_error(detail_of(error))
        return Problem(shown, failure.code, failure.retry, detail, await self._redacted(self._error_data))

    async def _redacted(self, data: Any) -> Any:
        if isinstance(data, str):
            return await self._calls.hooks.run_redact_error(storable(data))
        if isinstance(data, dict):
            return {await self._redacted(key): await self._redacted(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [await self._redacted(each) for each in data]
        return data

    def _lost_update(self, changed: list[str]) -> Problem | None:
        """An effect cannot be taken back, so it conflicts only where it would lose a parallel call's update."""
        frame = self._frame
        if self._effect == "none":
            lost = changed
            happened = "read"
        else:
            lost = [name for name in changed if frame.shadows(name)]
            happened = "ran, but its writes were dropped: it read"
        if not lost:
            return None
        return Problem(
            f'"{frame.name}" {happened} "{lost[0]}", which a parallel call changed', "conflict", self._effect != "once"
        )

    def _record(self, result: msgspec.Raw, problem: Problem | None, changed: list[str]) -> Entry:
        attempt = self._attempt
        frame = self._frame
        parent = self._step.parent
        entry = self._step.entry(frame.name)
        entry.effect = self._effect
        entry.waited = frame.has_waited
        entry.error = problem or (self._lost_update(changed) if changed else None)
        if problem and self._is_in_doubt:
            entry.time = attempt.runtime.clock()  # so that a retry of the turn finds it in doubt too
        if self._started:
            entry.sketch = self._started.sketch
            entry.line = self._started.line
        for name, sight in frame.seen.items():
            if name not in changed:
                entry.seen |= sight.digests()
            attempt.claims.add_call(self._step, frame.name, sight)
        if not entry.error:
            entry.result = result
            if frame.writes or frame.log or frame.events or frame.deliveries:
                self._move_staged(entry, parent)
        if self._kept and (self._effect != "none" or frame.has_steps or has_staged(entry)):
            entry.kept = self._kept
        if frame.has_waited:
            parent.note_wait_ended()
        entry.binding = self._effect == "once" or (self._effect != "none" and not entry.error)
        if entry.binding and entry.seen and self._step.outcomes:  # it may have read what a parallel call had staged
            attempt.replay.bind_unsaved()
        attempt.replay.record(entry)
        return entry

    def _move_staged(self, entry: Entry, parent: Frame) -> None:
        frame = self._frame
        entry.writes = frame.writes
        entry.log = tuple(frame.log)
        entry.events = tuple(frame.events)
        entry.deliveries = tuple(frame.deliveries)
        parent.merge(entry.writes, entry)
        frame.drop_staged()  # an abandoned thread may still write to the frame
