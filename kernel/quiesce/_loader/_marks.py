"""The decorators. They only mark a function or class; the host finds the marks when it loads the module."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, overload

from .._values._records import Effect

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)
Kind = Literal["tool", "handler", "trigger", "provide", "lifespan", "config"]
_MARKS = "_quiesce_marks"


class Mark(NamedTuple):
    kind: Kind
    options: dict[str, Any]


def marks_of(target: Any) -> tuple[Mark, ...]:
    found = getattr(target, "__dict__", {}).get(_MARKS) if callable(target) else None
    return found if isinstance(found, tuple) else ()


def _mark(target: Any, kind: Kind, /, **options: Any) -> Any:
    def apply(marked: Any) -> Any:
        if not callable(marked):
            raise TypeError(f"@{kind} takes its options by keyword, as in @{kind}(name=...)")
        setattr(marked, _MARKS, (Mark(kind, options), *marks_of(marked)))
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
    meta: Mapping[str, Any] | None = None,
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    effect: Effect = "once",
    name: str | None = None,
    timeout: float | None = None,
    meta: Mapping[str, Any] | None = None,
) -> Any:
    """Make a function a tool. Its signature gives the schema, and its docstring the description."""
    return _mark(function, "tool", effect=effect, name=name, timeout=timeout, meta=meta or {})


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
    subject: str,
    *,
    session: str | None = None,
    scope: str | None = None,
    reply: str | None = None,
    name: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[[F], F]:
    """Make a function a handler, with a `Trigger` that sends it the events on a subject pattern."""
    if not isinstance(subject, str):
        raise TypeError('@on needs a subject, as in @on("orders.*")')
    fields = {"subject": subject, "session": session, "scope": scope, "reply": reply, "options": dict(options or {})}
    decorate: Callable[[F], F] = _mark(None, "trigger", name=name, **fields)
    return decorate


def provide(function: F, /) -> F:
    """Mount what a function returns or yields, under the function's name, with its return type as the contract."""
    marked: F = _mark(function, "provide")
    return marked


def lifespan(function: F, /) -> F:
    """Run a function when the plugin starts. If it yields, the rest runs once the plugin has drained."""
    marked: F = _mark(function, "lifespan")
    return marked


@overload
def settings(struct: C, /) -> C: ...
@overload
def settings(*, top_level: bool = False) -> Callable[[C], C]: ...
def settings(struct: Any = None, /, *, top_level: bool = False) -> Any:
    """Read a struct or dataclass from `[plugin.NAME]`. With `top_level`, its fields are sections of the file itself."""
    return _mark(struct, "config", top_level=top_level)
