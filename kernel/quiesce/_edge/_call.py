"""The one path of every call: validate, hooks, journal, run."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel
import msgspec

from .._mounts._hooks import Call
from .._mounts._tool import Tool
from .._storage._runtime import logger
from .._values import _json
from .._values._errors import (
    CallError,
    Denied,
    InvalidInput,
    OutcomeUnknown,
    QuiesceError,
    describe,
    leaves,
    locate,
    suggest,
    worth_retrying,
)
from .._values._fault import own_fault
from .._values._records import NULL, Entry, Problem
from .._values._trace import TracedCall, fingerprint
from ._attempt import Attempt
from ._frame import Frame
from ._replay import keep_order, replay

if TYPE_CHECKING:
    from ._turn import Turn

MAX_CALL_DEPTH = 32
_ERRORS = {error.code: error for error in (Denied, OutcomeUnknown)}


async def call(turn: "Turn", name: str, args: Mapping[str, Any], key: str | None) -> msgspec.Raw:
    attempt = turn._attempt
    tool = attempt.generation.tools.get(name)
    if key is None or tool is None or tool.kind == "tool":
        try:
            args = _json.copy_object(args, "the argument object")
        except InvalidInput as error:
            raise CallError(f'"{name}" was not called: {error}', code="invalid", retry=False) from None
    frame = turn._frame.child(name, _json.canonical(args) if key is None else b"key " + key.encode())
    await attempt.admit(turn._frame)
    with attempt.running(frame):
        attempt.calls += 1
        if attempt.calls % 32 == 0:  # calls that never wait must not starve other sessions
            await anyio.lowlevel.checkpoint()
        traced = None
        if attempt.traced is not None:
            traced = attempt.traced[frame.id] = _trace(frame, tool, args)
        if frame.id in attempt.journal.entries and (entry := await replay(attempt, frame, args)):
            return answer(entry)
        if attempt.replay_only:
            await attempt.park(frame)
        flight = _Flight(turn._at(frame), tool)
        if traced:
            traced.start = attempt.runtime.clock()
        try:
            entry, cause = await flight.run(dict(args))
        finally:
            if traced:
                traced.end = attempt.runtime.clock()
        if key is not None and not entry.binding:
            attempt.journal.remember_arguments(entry, args)
        return answer(entry, cause)


def _trace(frame: Frame, tool: Tool | None, args: Mapping[str, Any]) -> TracedCall:
    kind, effect = (tool.kind, tool.effect) if tool else ("tool", "none")
    return TracedCall(frame.id, frame.path[-1], frame.name, kind, effect, *fingerprint(args))


def answer(entry: Entry, cause: BaseException | None = None) -> msgspec.Raw:
    if problem := entry.error:
        error = _ERRORS.get(problem.code, CallError)(problem.message, code=problem.code, retry=problem.retry)
        error._call = entry.id
        raise error from cause
    return entry.result


class _Flight:
    """A call that the journal could not answer."""

    def __init__(self, turn: "Turn", tool: Tool | None) -> None:
        self.turn = turn
        self.attempt: Attempt = turn._attempt
        self.frame: Frame = turn._frame
        self.tool = tool
        self.entry = Entry(self.frame.id, self.frame.name, self.frame.path)
        self.started_once = False

    async def run(self, args: dict[str, Any]) -> tuple[Entry, BaseException | None]:
        try:
            while True:
                result, error = await self._outcome(args)
                if self.attempt.unmatched and self.frame.writes:
                    await keep_order(self.attempt, self.frame, Entry(self.frame.id, "", writes=self.frame.writes))
                changed = self.frame.changed_by_siblings() if self.frame.seen else []
                if not changed or self.entry.effect != "none" or self.frame.counts:
                    break
                self.frame.seen = {}  # it made no call and has no effect, so it can simply run again
                self.frame.drop_staged()
            self._finish(result, error, changed)
            if self.started_once:
                await self.attempt.from_ledger(self.frame, self.attempt.save())
            return self.entry, error
        finally:
            if self.started_once:
                self.attempt.end_effect()

    async def _outcome(self, args: dict[str, Any]) -> tuple[msgspec.Raw, BaseException | None]:
        earlier = self.attempt.journal.entries.get(self.frame.id)
        if earlier and earlier.effect != "none":
            self.entry.effect = "once" if self.tool and self.tool.effect == "once" else earlier.effect
        result, error = NULL, None
        try:
            result = await (self._settle(args) if self.entry.effect == "once" else self._through_hooks(args))
        except BaseException as raised:
            error = own_fault(raised)
        if self.frame.children:
            await self.attempt.settle(self.frame, failed=error is not None)
        return result, error

    def _as_call(self, tool: Tool, args: dict[str, Any]) -> Call:
        frame = self.frame
        return Call(frame.id, frame.name, args, tool, frame.path[-1] if len(frame.path) > 1 else None)

    async def _settle(self, args: dict[str, Any]) -> msgspec.Raw:
        """A "once" call was interrupted. It cannot run again, but a hook may know how it went."""
        hooks, result = self.attempt.generation._hooks, None
        if self.tool and hooks.settle_call:
            frame = self.frame.child("settle_call()", b"")  # so that the tool's own calls never answer the hook's
            with self.attempt.running(frame):
                result = await hooks.run_settle_call(self.turn._at(frame), self._as_call(self.tool, args))
                await self.attempt.settle(frame, failed=False)
            self.frame.merge(frame.writes, frame)
        if result is None:
            raise self._unknown("was interrupted")
        return msgspec.Raw(_json.encode(result, f'the result of "{self.frame.name}"'))

    async def _through_hooks(self, args: dict[str, Any]) -> msgspec.Raw:
        name, tool, hooks = self.frame.name, self.tool, self.attempt.generation._hooks
        if tool is None:
            hint = suggest(name, self.attempt.generation.tools)
            raise CallError(f'no tool "{name}" is mounted.{hint}', code="not_found", retry=False)
        if len(self.frame.path) > MAX_CALL_DEPTH:
            raise CallError(f'"{name}" is more than {MAX_CALL_DEPTH} calls deep', retry=False)
        checked = validate(tool, args)
        call = self._as_call(tool, args)
        if hooks.before_call:
            call = await hooks.run_before_call(self.turn, call)
            checked = validate(tool, call.args)
            if self.attempt.traced and tool.kind == "model":  # a tool's final arguments may hold secrets
                self.attempt.traced[self.frame.id].args = fingerprint(call.args)[0]
        try:
            result = msgspec.Raw(_json.encode(await self._invoke(tool, checked), f'the result of "{name}"'))
        except BaseException as error:
            if hooks.after_call:
                problem = self._problem(own_fault(error))
                failure = CallError(problem.message, code=problem.code, retry=problem.retry)
                await hooks.run_after_call(self.turn, call, None, failure)
            raise
        if hooks.after_call:
            changed = await hooks.run_after_call(self.turn, call, _json.decode(result), None)
            result = msgspec.Raw(_json.encode(changed, f'the result of "{name}"'))
        return result

    async def _invoke(self, tool: Tool, args: Any) -> Any:
        if tool.effect != "none":
            started = Entry(self.frame.id, tool.name, self.frame.path, tool.effect, done=False)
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

    def _problem(self, error: BaseException) -> Problem:
        first = next(leaves(error))
        code = first.code if isinstance(first, CallError) else CallError.code
        return Problem(describe(error), str(code), worth_retrying(error) and self.entry.effect != "once")

    def _finish(self, result: msgspec.Raw, error: BaseException | None, changed: list[str]) -> None:
        entry, frame = self.entry, self.frame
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
            entry.error = self._problem(error)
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
        self.attempt.record(entry)


def validate(tool: Tool, args: dict[str, Any]) -> Any:
    try:
        return tool.validate(args)
    except ValueError as error:
        raise CallError(f'invalid arguments for "{tool.name}": {error}', code="invalid", retry=False) from None
