"""The decorators. They only mark a function or class; the host finds the marks when it loads the module."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, overload

from .._mounts._marked import MARKS, Kind, Mark, marks_of
from .._values._records import Effect
from .._values._subject import Subject

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)
MARKED_HERE = "__quiesce_marked__"  # in a module: each mark that its top level and classes made, with what it is on


def _as_function(target: Any) -> Any:
    """A stand-in for a bound method, a partial or a callable object, which has a name and can hold marks."""
    inner = target
    fixed: Mapping[str, Any] = {}
    if isinstance(target, functools.partial):
        inner = target.func
        fixed = target.keywords
    function: Any = functools.partial(target)
    function.__annotations__ = {}  # a builtin has none to copy
    if hasattr(inner, "__name__"):
        functools.update_wrapper(function, inner, updated=())
    else:  # a callable object
        functools.update_wrapper(function, type(inner).__call__, updated=())
        function.__name__ = type(inner).__name__
        function.__doc__ = function.__doc__ or inner.__doc__
    # What a partial has fixed is not for a caller to see or to replace.
    free = [each for each in inspect.signature(target).parameters.values() if each.name not in fixed]
    function.__signature__ = inspect.Signature(free)
    return function


def _mark(target: Any, kind: Kind, /, **options: Any) -> Any:
    def apply(marked: Any) -> Any:
        if isinstance(marked, (staticmethod, classmethod)):
            return type(marked)(apply(marked.__func__))
        if not callable(marked):
            raise TypeError(f"@{kind} takes its options by keyword, as in @{kind}(name=...)")
        caller: Any = inspect.currentframe()
        while caller.f_globals is globals():
            caller = caller.f_back
        if inspect.ismethod(marked) or not (hasattr(marked, "__dict__") and hasattr(marked, "__name__")):
            marked = _as_function(marked)
        mark = Mark(kind, options)
        setattr(marked, MARKS, (mark, *marks_of(marked)))
        if not caller.f_code.co_flags & inspect.CO_OPTIMIZED:  # it is not in a function
            caller.f_globals.setdefault(MARKED_HERE, []).append((mark, getattr(marked, "__qualname__", "")))
            if isinstance(marked, functools.partial):
                marked.__module__ = caller.f_globals.get("__name__")
        return marked

    return apply if target is None else apply(target)


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    effect: Effect = "once",
    name: str | None = None,
    timeout: float | None = None,
    retries: int | None = None,
    meta: Mapping[str, Any] | None = None,
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    effect: Effect = "once",
    name: str | None = None,
    timeout: float | None = None,
    retries: int | None = None,
    meta: Mapping[str, Any] | None = None,
) -> Any:
    """Make a function a tool. Its signature gives the schema, and its docstring the description."""
    return _mark(function, "tool", effect=effect, name=name, timeout=timeout, retries=retries, meta=meta or {})


@overload
def handler(function: F, /) -> F: ...
@overload
def handler(
    *, name: str | None = None, deadline: float | None = None, retries: int | None = None
) -> Callable[[F], F]: ...
def handler(
    function: Any = None, /, *, name: str | None = None, deadline: float | None = None, retries: int | None = None
) -> Any:
    """Make a function a handler, named `PLUGIN.FUNCTION` by default, that messages can be sent to."""
    return _mark(function, "handler", name=name, deadline=deadline, retries=retries)


def on(
    subject: str | Subject[Any],
    *,
    session: str | None = None,
    scope: str | None = None,
    reply: str | None = None,
    name: str | None = None,
    options: Mapping[str, Any] | None = None,
    priority: int | None = None,
    internal: bool = False,
) -> Callable[[F], F]:
    """Make a function a handler, with a `Trigger` that sends it the events on a subject pattern."""
    data_type: Any = Any
    if isinstance(subject, Subject):
        data_type = subject.type
        subject = subject.name
    if not isinstance(subject, str):
        raise TypeError('@on needs a subject, as in @on("orders.*")')
    fields = {"subject": subject, "session": session, "scope": scope, "reply": reply, "options": dict(options or {})}
    mark = _mark(None, "trigger", name=name, priority=priority, internal=internal, data_type=data_type, **fields)
    return cast(Callable[[F], F], mark)


def provide(function: F, /) -> F:
    """Mount what a function returns or yields, under the function's name, with its return type as the contract."""
    return cast(F, _mark(function, "provide"))


def lifespan(function: F, /) -> F:
    """Run a function when the plugin starts. If it yields, the rest runs once the plugin has drained."""
    return cast(F, _mark(function, "lifespan"))


@overload
def settings(struct: C, /) -> C: ...
@overload
def settings(*, top_level: bool = False) -> Callable[[C], C]: ...
def settings(struct: Any = None, /, *, top_level: bool = False) -> Any:
    """Read a struct, dataclass or Pydantic model from `[plugin.NAME]`.

    With `top_level`, its fields are the file's sections.
    """
    return _mark(struct, "config", top_level=top_level)
