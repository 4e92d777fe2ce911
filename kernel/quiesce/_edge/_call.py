"""The one path of every call: name it, ask the journal, and otherwise run it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio.lowlevel
import msgspec

from .._mounts._hooks import Hooks
from .._mounts._mount import Generation
from .._mounts._tool import Handler, Tool
from .._storage._journal import outcome_of
from .._storage._state import Writes
from .._values import _json
from .._values._errors import CallError, InvalidInput, Parked, explain, locate, raised_at
from .._values._event import Event
from .._values._identity import identities
from .._values._records import NULL
from .._values._trace import Trace, TracedCall, fingerprint
from ._answering import answer
from ._attempt import Attempt
from ._frame import Frame
from ._live_call import LiveCall
from ._naming import name_step
from ._performing import perform
from ._places import calling_place
from ._step import Step
from ._turn import Turn

_NO_HOOKS = Hooks([])
_CALLS_BETWEEN_CHECKPOINTS = 32  # calls that never wait must not starve other sessions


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
            resumed = bool(attempt.journal.entries)
            async with self.hooks.around("around_turn", turn=turn, resumed=resumed) as entered:
                with attempt.flight.inside_contexts(entered):
                    return await self._handle(handler, turn)
        except Exception as error:
            if self.traced is not None:
                self._failure = await self.hooks.run_redact_error(explain(error))
            raise
        finally:
            attempt.replay.replace_undos()

    async def _handle(self, handler: Handler, turn: Turn) -> msgspec.Raw:
        attempt = self.attempt
        root = attempt.root
        hooks = _NO_HOOKS if attempt.delivery.undoes else self.hooks  # the turn that it undoes has passed them
        # Each attempt gets its own copy, so a handler that changes the data does not change the next one's.
        event = _json.decode(_json.dumps(attempt.delivery.event), Event)
        if hooks.before_turn:
            event = await hooks.run_before_turn(turn, event)
        result: Any = await handler.run(turn, event)
        await attempt.flight.join(root, failed=False)
        if hooks.after_turn:
            result = await hooks.run_after_turn(turn, event, _json.copy(result, "the turn's result"))
            await attempt.flight.join(root, failed=False)
        if root.writes and self.hooks.before_edge and attempt.is_live:
            if self.traced is not None:  # a replay runs no such hook, so its trace must show nothing of one
                self._handlers_writes = {key: [*staged] for key, staged in root.writes.items()}
            await self.hooks.run_each("before_edge", turn=turn, keys=[*root.writes])
        if result is None:
            return NULL
        return msgspec.Raw(_json.encode(result, "the turn's result"))

    async def call(
        self, parent: Frame, context: Mapping[str, Any], called: str | Tool, args: Mapping[str, Any], key: str | None
    ) -> msgspec.Raw:
        attempt = self.attempt
        if isinstance(called, Tool):
            name = called.name
            tool: Tool | None = called
        else:
            name = called
            tool = self.mounts.tools.get(called)
        given = args
        if key is None or tool is None or tool.kind == "tool":
            try:
                args = _json.copy_object(args, "the argument object")
            except InvalidInput as error:
                raise CallError(f'"{name}" was not called: {error}', code="invalid", retry=False) from None
        if key is None:
            schema = tool.input_schema if tool else {}
            identity = attempt.replay.identity_of(parent, name, identities(given, args), args, schema)
        else:
            identity = b"key " + key.encode()
        await attempt.flight.admit(parent)
        step = name_step(attempt, parent, name, identity)
        if step.outcomes or (tool and tool.effect != "none"):
            step.place = calling_place() or step.place
        work = partial(self._answer_or_run, step, context, tool, args, key is not None)
        return await perform(attempt, step, name, work, entry_name=name)

    async def _answer_or_run(
        self,
        step: Step,
        context: Mapping[str, Any],
        tool: Tool | None,
        args: Mapping[str, Any],
        is_keyed: bool,
        frame: Frame,
    ) -> msgspec.Raw:
        attempt = self.attempt
        frame.given = args
        self._count += 1
        if self._count % _CALLS_BETWEEN_CHECKPOINTS == 0:
            await anyio.lowlevel.checkpoint()
        traced = None
        if self.traced is not None:
            traced = self.traced[frame.id] = _trace_call(frame, tool, args)
        if step.id in attempt.journal.entries and (entry := await answer(attempt, step, frame, args)):
            if is_keyed:
                attempt.claims.add_keyed_call(entry, args)
            return outcome_of(entry)
        await attempt.begin(step, frame, args, tool)
        if traced:
            traced.start = attempt.runtime.clock()
        try:
            entry, cause = await LiveCall(self, step, frame, context, tool).run(dict(args))
        finally:
            if traced:
                traced.end = attempt.runtime.clock()
        if traced and cause:
            traced.place = raised_at(cause)
        if is_keyed:
            attempt.claims.add_keyed_call(entry, args)
        if is_keyed and not entry.binding:
            attempt.journal.remember_arguments(entry, args)
        return outcome_of(entry, cause)

    def trace(self, began: float, *, is_parked: bool) -> Trace:
        attempt = self.attempt
        stop = attempt.flight.stop
        error = self._failure
        if stop and not isinstance(stop, Parked):
            error = locate(stop)
        observed = [entry for entry in attempt.replay.observed_by(attempt.root) if entry.read is None]
        return Trace(
            session=attempt.session.name,
            turn=attempt.delivery.id,
            number=attempt.session.head.turns + 1,
            scope=attempt.scope,
            start=began,
            end=attempt.runtime.clock(),
            options=attempt.delivery.options,
            context=attempt.delivery.context,
            calls=[*(self.traced or {}).values()],
            journal=[*(attempt.journal.entries | {entry.id: entry for entry in observed}).values()],
            reads={key: value.decode() if value else None for key, value in attempt.reads.values().items()},
            scans=attempt.reads.scans(),
            writes=self._handlers_writes or attempt.root.writes,
            events=attempt.root.events,
            error=None if is_parked else error,
            waits=attempt.flight.waits if is_parked else [],
        )


def _trace_call(frame: Frame, tool: Tool | None, args: Mapping[str, Any]) -> TracedCall:
    shown, digest = fingerprint(args)
    return TracedCall(
        id=frame.id,
        parent=frame.path[-1],
        name=frame.name,
        kind=tool.kind if tool else "tool",
        effect=tool.effect if tool else "none",
        args=shown,
        digest=digest,
    )
