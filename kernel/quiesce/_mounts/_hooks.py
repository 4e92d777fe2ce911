"""Hooks. pluggy validates and orders them; the kernel awaits them."""

import copy
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from types import CodeType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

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
from ._hook_specs import HOOK_NAMES, Specs
from ._hook_specs import Call as Call
from ._tool import Tool

if TYPE_CHECKING:
    from .._edge._turn import Turn

F = TypeVar("F", bound=Callable[..., Any])
_OBSERVER_DEADLINE = 30.0


class Hook(msgspec.Struct, frozen=True):
    plugin: str
    name: str
    parameters: Sequence[str]
    options: Mapping[str, Any]
    run: Callable[..., Any]  # takes all that the hook's spec offers, by name or in order
    only_with: str = ""  # a key of the context, without which it is passed over


def only_with(key: str) -> Callable[[F], F]:
    """Mark a `before_call` or `after_edge` hook that is to be skipped unless the context has a key."""

    def mark(function: F) -> F:
        vars(function)["quiesce_only_with"] = key
        return function

    return mark


def bind_hook(plugin: str, function: Any, parameters: Sequence[str], services: Mapping[str, Any]) -> Hook:
    """Every call of every turn passes several hooks, so each gets a lambda that is compiled for its own parameters."""
    options = function.quiesce_impl
    code = _compile_call(options.get("specname") or function.__name__, (*parameters, *services))
    run = eval(code, {**services, "__function": function})
    return Hook(plugin, function.__name__, parameters, options, run, getattr(function, "quiesce_only_with", ""))


@functools.cache
def _compile_call(hook: str, parameters: tuple[str, ...]) -> CodeType:
    """Such as `lambda turn, call: __function(call=call, policy=policy)`."""
    offered: list[str] = []
    if hook in HOOK_NAMES:
        offered = [*inspect.signature(getattr(Specs(), hook)).parameters]
    passed = [f"{name}={name}" for name in parameters]
    return compile(f"lambda {', '.join(offered)}: __function({', '.join(passed)})", __file__, "eval")


class Hooks:
    """The hooks of one generation, in the order in which they run."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        found = _in_order(hooks)
        self._by_name = found
        # Each of these is tested on every turn or call, so that a hook which nobody has costs nothing.
        self.before_turn = found["before_turn"]
        self.after_turn = found["after_turn"]
        self.before_call = found["before_call"]
        self.after_call = found["after_call"]
        self.settle_call = found["settle_call"]
        self.count_turn = found["count_turn"]
        self.after_attempt = found["after_attempt"]
        self.after_edge = found["after_edge"]
        self.stand_in = found["stand_in"]
        self.before_edge = found["before_edge"]
        self.around_call = found["around_call"]
        self.around_turn = found["around_turn"]

    @asynccontextmanager
    async def around(self, name: str, **offered: Any) -> AsyncIterator[int]:
        """Enter the contexts that the hooks give, and say how many of them may hold something, such as a permit."""
        entered = 0
        async with AsyncExitStack() as stack:
            for hook in self._by_name[name]:
                context = await _run_or_deny(hook, **offered)
                if context:
                    await stack.enter_async_context(context)
                    entered += not getattr(context, "holds_nothing", False)
            yield entered

    @contextmanager
    def around_thread(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for hook in self._by_name["around_thread"]:
                try:
                    context = hook.run(name)
                    if context is not None:
                        stack.enter_context(context)
                except Exception as error:  # the function has not begun, so its failure is certain
                    raise CallError(str(_failure(hook, f"failed: {locate(error)}"))) from error
            yield

    async def run_each(self, name: str, **offered: Any) -> None:
        for hook in self._by_name[name]:
            await _run_or_deny(hook, **offered)

    def without_call_hooks(self, plugins: Container[str]) -> "Hooks":
        rest = copy.copy(self)
        rest.before_call = [hook for hook in self.before_call if hook.plugin not in plugins]
        rest.after_call = [hook for hook in self.after_call if hook.plugin not in plugins]
        rest.around_call = ()
        return rest

    async def run_before_turn(self, turn: "Turn", event: Event) -> Event:
        for hook in self.before_turn:
            changed = await _run_or_deny(hook, turn=turn, event=event)
            if not isinstance(changed, Event | None):
                raise _failure(hook, "must return an Event or None, or raise")
            event = changed or event
        return event

    async def run_after_turn(self, turn: "Turn", event: Event, result: Any) -> Any:
        for hook in self.after_turn:
            changed = await _run_or_deny(hook, turn=turn, event=event, result=result)
            if changed is not None:
                result = changed
        return result

    async def run_after_edge(self, session: str, record: TurnRecord) -> None:
        hooks = [hook for hook in self.after_edge if not hook.only_with or hook.only_with in record.context]
        if any("record" in hook.parameters for hook in hooks):
            record = _json.decode(_json.dumps(record), TurnRecord)  # as it will be read back
        for hook in hooks:
            await _run_or_log(hook, session=session, record=record)

    async def run_after_attempt(self, trace: Trace) -> None:
        for hook in self.after_attempt:
            await _run_or_log(hook, trace=trace)

    async def run_count_turn(self, session: str, record: TurnRecord, context: Mapping[str, Any]) -> list[Any]:
        counts = [await _run_or_log(hook, session=session, record=record, context=context) for hook in self.count_turn]
        return [amounts for amounts in counts if amounts is not None]

    async def run_show_error(self, error: BaseException, text: str) -> str:
        for hook in self._by_name["show_error"]:
            changed = await _run_or_log(hook, error=error, text=text)
            text = storable(str(changed or text))
        return text

    async def run_redact_error(self, text: str) -> str:
        if not text:
            return text
        for hook in self._by_name["redact_error"]:
            changed = await _run_or_log(hook, text=text)
            text = storable(str(changed or text))
        return text

    async def run_settle_call(self, turn: "Turn", call: Call) -> Any:
        for hook in self.settle_call:
            try:
                result = await _run_or_deny(hook, turn=turn, call=call)
                if result is not None:
                    return result
            except _HookFailed as error:  # a denial would say that the call never ran
                logger.error("%s", error)
        return None

    async def run_before_call(self, turn: "Turn", call: Call) -> Call:
        for hook in self.before_call:
            if hook.only_with and hook.only_with not in turn.context:
                continue
            try:  # as `_run_or_deny`, without the cost of a coroutine
                args = hook.run(turn, call)
                if args is not None and inspect.isawaitable(args):
                    args = await args
            except BaseException as error:
                _blame(hook, error)
            if args is None:
                continue
            if not isinstance(args, dict):  # `return False` must not pass for a refusal that worked
                raise _failure(hook, "must return arguments or None, or raise")
            if call.tool.kind == "tool":  # the arguments of other kinds need not be plain JSON
                args = _json.copy_object(args, "the value")
            call = msgspec.structs.replace(call, args=args)
        return call

    async def run_stand_in(self, turn: "Turn", call: Call) -> Call:
        for hook in self.stand_in:
            tool = await _run_or_deny(hook, turn=turn, call=call)
            if not isinstance(tool, Tool | None):
                raise _failure(hook, "must return a Tool or None, or raise")
            call = msgspec.structs.replace(call, tool=tool or call.tool)
        return call

    async def run_after_call(self, turn: "Turn", call: Call, result: Any) -> Any:
        for hook in self.after_call:
            try:  # as `_run_or_deny`, without the cost of a coroutine
                changed = hook.run(turn, call, result, None)
                if changed is not None and inspect.isawaitable(changed):
                    changed = await changed
            except BaseException as error:
                _blame(hook, error)
            if changed is not None:
                result = changed
        return result

    async def run_after_failure(self, turn: "Turn", call: Call, first: CallError) -> None:
        error = first
        for hook in self.after_call:
            try:
                await _run_or_deny(hook, turn=turn, call=call, result=None, error=error)
            except CallError as replacement:
                error = replacement
        if error is not first:
            raise error


class _Members(SimpleNamespace):
    """pluggy inspects each name that `dir` gives, which would be much of a kernel's start."""

    def __dir__(self) -> list[str]:
        return list(vars(self))


def _in_order(hooks: Sequence[Hook]) -> Mapping[str, Sequence[Hook]]:
    if not hooks:
        return dict.fromkeys(HOOK_NAMES, ())
    manager = pluggy.PluginManager("quiesce")
    by_name: dict[str, Sequence[Hook]] = dict.fromkeys(HOOK_NAMES, ())
    used = set()
    for index, hook in enumerate(hooks):
        name = hook.options.get("specname") or hook.name
        if name not in HOOK_NAMES and not hook.options.get("optionalhook"):
            raise PluginError(f'there is no hook "{name}".{suggest(name, HOOK_NAMES)}')
        if hook.options.get("wrapper") or hook.options.get("hookwrapper"):
            raise PluginError(f'hook "{name}" is a wrapper, which cannot be awaited: use around_call or around_turn')
        if name in HOOK_NAMES and name not in used:
            used.add(name)
            manager.add_hookspecs(_Members(**{name: getattr(Specs(), name)}))  # type: ignore[arg-type]
        try:
            manager.register(_Members(**{name: _for_pluggy(hook)}), f"{hook.plugin} ({index})")
        except pluggy.PluginValidationError as error:
            raise PluginError(" ".join(str(error).split())) from None
    for name in used:
        last_first = getattr(manager.hook, name).get_hookimpls()
        by_name[name] = [vars(each.function)["hook"] for each in reversed(last_first)]
    return by_name


class _HookFailed(Denied):
    """A hook failed, as opposed to refusing."""


async def _run_or_log(hook: Hook, **offered: Any) -> Any:
    """Run a hook that has no say in how the turn ends, so that neither its bug nor its silence can hold a session."""
    try:
        answer = _start(hook, offered)
        if not inspect.isawaitable(answer):
            return answer
        with anyio.move_on_after(_OBSERVER_DEADLINE):
            return await _finish(hook, answer)
        raise _failure(hook, f"took longer than {_OBSERVER_DEADLINE:g} s")
    except CallError as error:
        logger.error("%s", error)
        return None


async def _run_or_deny(hook: Hook, **offered: Any) -> Any:
    """Run a hook that may be a guard, so that a bug in it denies what it was asked about."""
    answer = _start(hook, offered)
    if answer is not None and inspect.isawaitable(answer):
        return await _finish(hook, answer)
    return answer


def _start(hook: Hook, offered: dict[str, Any]) -> Any:
    try:
        return hook.run(**offered)
    except BaseException as error:
        _blame(hook, error)


async def _finish(hook: Hook, answer: Awaitable[Any]) -> Any:
    try:
        return await answer
    except BaseException as error:
        _blame(hook, error)


def _blame(hook: Hook, error: BaseException) -> NoReturn:
    if isinstance(error, CallError):
        raise error
    raise _failure(hook, f"failed: {locate(own_fault(error))}") from error


def _failure(hook: Hook, problem: str) -> Denied:
    return _HookFailed(f'hook "{hook.name}" of plugin "{hook.plugin}" {problem}')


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
