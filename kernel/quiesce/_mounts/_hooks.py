"""Hooks. pluggy validates and orders them; the kernel awaits them."""

import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import anyio
import msgspec
import pluggy

from .._storage._runtime import logger
from .._values import _json
from .._values._errors import CallError, Denied, PluginError, locate, storable, suggest
from .._values._event import Event
from .._values._fault import own_fault
from .._values._records import TurnRecord
from .._values._trace import Trace
from ._tool import Tool

if TYPE_CHECKING:
    from .._edge._turn import Turn

hookimpl = pluggy.HookimplMarker("quiesce")
_hookspec = pluggy.HookspecMarker("quiesce")
_CONSULT_DEADLINE = 30.0


class Call(msgspec.Struct, frozen=True):
    """A call, as hooks see it. `id` is the same on every attempt; `parent` is the id of the call that made it."""

    id: str
    name: str
    args: dict[str, Any]
    tool: Tool
    parent: str | None


class Specs:
    @_hookspec
    def before_turn(self, turn: "Turn", event: Event) -> Event | None:
        """Runs before each attempt's handler. Return an event to replace it, or raise to fail the turn."""

    @_hookspec
    def after_turn(self, turn: "Turn", event: Event, result: Any) -> Any:
        """Runs after the handler and before the edge. Return a result to replace it, or raise to fail the turn."""

    @_hookspec
    def before_edge(self, turn: "Turn", keys: Sequence[str]) -> None:
        """Runs last in a turn that is about to commit writes to these keys. It may stage more, or raise to fail it."""

    @_hookspec
    def after_edge(self, session: str, record: TurnRecord) -> None:
        """Observes a turn that has ended in any way. It is skipped if the worker dies first."""

    @_hookspec
    def after_attempt(self, trace: Trace) -> None:
        """Observes what an attempt did, before its edge. Calls are traced only while a plugin has this hook."""

    @_hookspec
    def before_call(self, turn: "Turn", call: Call) -> dict[str, Any] | None:
        """Return arguments to replace the call's, or raise to deny it."""

    @_hookspec
    def stand_in(self, turn: "Turn", call: Call) -> Tool | None:
        """Return a tool to run in place of the call's own, once every `before_call` has let the call pass."""

    @_hookspec
    def after_call(self, turn: "Turn", call: Call, result: Any, error: CallError | None) -> Any:
        """Return a result to replace a successful one, or raise to withhold it or to replace an `error`."""

    @_hookspec
    def around_call(self, turn: "Turn", call: Call) -> AbstractAsyncContextManager[Any] | None:
        """Return a context to run the tool in. It is entered after every `before_call`, and may `turn.hold`."""

    @_hookspec
    def around_turn(self, turn: "Turn", resumed: bool) -> AbstractAsyncContextManager[Any] | None:
        """Return a context to run an attempt's handler in. A `resumed` turn has a journal from an earlier one."""

    @_hookspec
    def settle_call(self, turn: "Turn", call: Call) -> Any:
        """A "once" call was interrupted. Return its result, raise its `CallError`, or leave its outcome unknown.

        It may send and wait. For a result of null, return `msgspec.Raw(b"null")`.
        """

    @_hookspec
    def show_error(self, error: BaseException, text: str) -> str | None:
        """Return other text for what a failed call's or turn's caller is told. Dead letters and logs keep the whole."""

    @_hookspec
    def redact_error(self, text: str) -> str | None:
        """Return other text for the whole error that is stored for operators, as in a dead letter."""

    @_hookspec
    def count_turn(self, session: str, record: TurnRecord, context: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Return amounts to add to keys in the edge's own commit, however the turn ends. It may be asked again."""

    @_hookspec
    def delete_session(self, session: str, scope: str | None, cleanup: Any) -> None:
        """Remove what the plugin keeps of a session. `cleanup` is a `contracts.keys.Cleanup`. It is asked again."""

    @_hookspec
    def erase_scope(self, scope: str, cleanup: Any) -> None:
        """Remove what the plugin keeps of a scope outside its sessions and `scopes/SCOPE/`. It is asked again."""


_NAMES = [name for name in vars(Specs) if not name.startswith("_")]


class Hook(NamedTuple):
    plugin: str
    name: str
    parameters: Sequence[str]
    options: Mapping[str, Any]
    run: Callable[..., Any]


class Hooks:
    """The hooks of one generation, in the order in which they run."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        found = self._found = _in_order(hooks) if hooks else dict.fromkeys(_NAMES, ())
        self.before_turn, self.after_turn = found["before_turn"], found["after_turn"]
        self.before_call, self.after_call = found["before_call"], found["after_call"]
        self.settle_call, self.count_turn = found["settle_call"], found["count_turn"]
        self.after_attempt, self.after_edge = found["after_attempt"], found["after_edge"]
        self.stand_in, self.before_edge = found["stand_in"], found["before_edge"]
        self.around_call, self.around_turn = found["around_call"], found["around_turn"]

    @asynccontextmanager
    async def around(self, name: str, **offered: Any) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for hook in self._found[name]:
                if context := await _guard(hook, **offered):
                    await stack.enter_async_context(context)
            yield

    async def run_each(self, name: str, **offered: Any) -> None:
        for hook in self._found[name]:
            await _guard(hook, **offered)

    def without_call_hooks(self, plugins: Container[str]) -> "Hooks":
        rest = copy.copy(self)
        rest.before_call = [hook for hook in self.before_call if hook.plugin not in plugins]
        rest.after_call = [hook for hook in self.after_call if hook.plugin not in plugins]
        rest.around_call = ()
        return rest

    async def run_before_turn(self, turn: "Turn", event: Event) -> Event:
        for hook in self.before_turn:
            if not isinstance(changed := await _guard(hook, turn=turn, event=event), Event | None):
                raise _denial(hook, "must return an Event or None, or raise")
            event = changed or event
        return event

    async def run_after_turn(self, turn: "Turn", event: Event, result: Any) -> Any:
        for hook in self.after_turn:
            if (changed := await _guard(hook, turn=turn, event=event, result=result)) is not None:
                result = changed
        return result

    async def run_after_edge(self, session: str, record: TurnRecord) -> None:
        if any("record" in hook.parameters for hook in self.after_edge):
            record = _json.decode(_json.dumps(record), TurnRecord)  # as it will be read back
        for hook in self.after_edge:
            await _consult(hook, session=session, record=record)

    async def run_after_attempt(self, trace: Trace) -> None:
        for hook in self.after_attempt:
            await _consult(hook, trace=trace)

    async def run_count_turn(self, session: str, record: TurnRecord, context: Mapping[str, Any]) -> list[Any]:
        counts = [await _consult(hook, session=session, record=record, context=context) for hook in self.count_turn]
        return [amounts for amounts in counts if amounts is not None]

    async def run_show_error(self, error: BaseException, text: str) -> str:
        for hook in self._found["show_error"]:
            text = storable(str(await _consult(hook, error=error, text=text) or text))
        return text

    async def run_redact_error(self, text: str) -> str:
        for hook in self._found["redact_error"] if text else ():
            text = storable(str(await _consult(hook, text=text) or text))
        return text

    async def run_settle_call(self, turn: "Turn", call: Call) -> Any:
        for hook in self.settle_call:
            try:
                if (result := await _guard(hook, turn=turn, call=call)) is not None:
                    return result
            except _Broken as error:  # a denial would say that the call never ran
                logger.error("%s", error)
        return None

    async def run_before_call(self, turn: "Turn", call: Call) -> Call:
        for hook in self.before_call:
            if isinstance(args := _start(hook, {"turn": turn, "call": call}), _Pending):
                args = await args.finish()
            if args is None:
                continue
            if not isinstance(args, dict):  # `return False` must not pass for a refusal that worked
                raise _denial(hook, "must return arguments or None, or raise")
            if call.tool.kind == "tool":  # a model's arguments need not be plain JSON
                args = _json.copy_object(args, "the value")
            call = msgspec.structs.replace(call, args=args)
        return call

    async def run_stand_in(self, turn: "Turn", call: Call) -> Call:
        for hook in self.stand_in:
            if not isinstance(tool := await _guard(hook, turn=turn, call=call), Tool | None):
                raise _denial(hook, "must return a Tool or None, or raise")
            call = msgspec.structs.replace(call, tool=tool or call.tool)
        return call

    async def run_after_call(self, turn: "Turn", call: Call, result: Any) -> Any:
        for hook in self.after_call:
            if (changed := await _guard(hook, turn=turn, call=call, result=result, error=None)) is not None:
                result = changed
        return result

    async def run_after_failure(self, turn: "Turn", call: Call, first: CallError) -> None:
        error = first
        for hook in self.after_call:
            try:
                await _guard(hook, turn=turn, call=call, result=None, error=error)
            except CallError as replacement:
                error = replacement
        if error is not first:
            raise error


def _in_order(hooks: Iterable[Hook]) -> Mapping[str, Sequence[Hook]]:
    manager = pluggy.PluginManager("quiesce")
    manager.add_hookspecs(Specs)
    for index, hook in enumerate(hooks):
        name = hook.options.get("specname") or hook.name
        if name not in _NAMES and not hook.options.get("optionalhook"):
            raise PluginError(f'there is no hook "{name}".{suggest(name, _NAMES)}')
        if hook.options.get("wrapper") or hook.options.get("hookwrapper"):
            raise PluginError(f'hook "{name}" is a wrapper, which cannot be awaited: use around_call or around_turn')
        try:
            manager.register(SimpleNamespace(**{name: _for_pluggy(hook)}), f"{hook.plugin} ({index})")
        except pluggy.PluginValidationError as error:
            raise PluginError(" ".join(str(error).split())) from None
    order = {name: getattr(manager.hook, name).get_hookimpls()[::-1] for name in _NAMES}
    return {name: [vars(each.function)["hook"] for each in order[name]] for name in order}


class _Broken(Denied):
    """A hook failed, as opposed to refusing."""


async def _consult(hook: Hook, **offered: Any) -> Any:
    """Run a hook that has no say in how the turn ends, so that neither its bug nor its silence can hold a session."""
    try:
        if not isinstance(answer := _start(hook, offered), _Pending):
            return answer
        with anyio.move_on_after(_CONSULT_DEADLINE):
            return await answer.finish()
        raise _denial(hook, f"took longer than {_CONSULT_DEADLINE:g} s")
    except CallError as error:
        logger.error("%s", error)
        return None


async def _guard(hook: Hook, **offered: Any) -> Any:
    return await answer.finish() if isinstance(answer := _start(hook, offered), _Pending) else answer


class _Pending(NamedTuple):
    hook: Hook
    answer: Awaitable[Any]

    async def finish(self) -> Any:
        try:
            return await self.answer
        except BaseException as error:
            _blame(self.hook, error)


def _start(hook: Hook, offered: dict[str, Any]) -> Any:
    """A hook's answer, or a `_Pending` one. Most hooks answer at once, and those should cost no coroutine."""
    if len(offered) != len(hook.parameters):
        offered = {name: offered[name] for name in hook.parameters}
    try:
        answer = hook.run(**offered)
    except BaseException as error:
        _blame(hook, error)
    return _Pending(hook, answer) if answer is not None and inspect.isawaitable(answer) else answer


def _blame(hook: Hook, error: BaseException) -> NoReturn:
    if isinstance(error, CallError):
        raise error
    raise _denial(hook, f"failed: {locate(own_fault(error))}") from error


def _denial(hook: Hook, problem: str) -> Denied:
    return _Broken(f'hook "{hook.name}" of plugin "{hook.plugin}" {problem}')


def _for_pluggy(hook: Hook) -> Callable[[], None]:
    """pluggy reads parameters from a function's code, so it is shown one that lacks the injected ones."""

    def function() -> None: ...

    count = len(hook.parameters)
    function.__code__ = function.__code__.replace(
        co_varnames=tuple(hook.parameters), co_argcount=count, co_nlocals=count
    )
    function.__name__ = function.__qualname__ = hook.name
    vars(function).update(hook=hook, quiesce_impl={**hook.options, "specname": None})
    return function
