"""The marks that the decorators leave on a function, and how a marked function stands for its tool or its handler."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from .._values._errors import InvalidInput
from .._values._event import Event
from .._values._installed import entry_points

Kind = Literal["tool", "handler", "trigger", "provide", "lifespan", "config"]
MARKS = "_quiesce_marks"
RENAMED_MODULE = "_quiesce_plugin_"  # begins the name of a plugin's module, where its file's name is taken

# By module and qualified name. One plugin may hold a copy of another's function, from before that one was loaded.
_handler_names: dict[tuple[str, str], str] = {}
# By module, the names that the config gives to plugins which run in other processes.
_plugins_elsewhere: dict[str, str] = {}


class _Injected:
    def __repr__(self) -> str:
        return "injected"


injected: Any = _Injected()
"""The default of a parameter that is injected. It lets a type checker accept a call that leaves the parameter out."""


class Mark(NamedTuple):
    kind: Kind
    options: dict[str, Any]


NamedCall = tuple[str, Mapping[str, Any] | None, str | None, Any]  # the tool, its arguments, a key, the result's type


def marks_of(target: Any) -> tuple[Mark, ...]:
    found = getattr(target, "__dict__", {}).get(MARKS) if callable(target) else None
    return found if isinstance(found, tuple) else ()


def call_by_name(
    name: str, args: Mapping[str, Any] | None = None, *, key: str | None = None, type: Any = Any
) -> NamedCall:
    return name, args, key, type


def call_by_function(function: Callable[..., Any], /, *given: Any, **keywords: Any) -> NamedCall:
    mark = next((mark for mark in marks_of(function) if mark.kind == "tool"), None)
    if mark is None:
        raise InvalidInput(f"{_described(function)} is no tool: mark it with @tool, or give a tool's name")
    name = mark.options["name"] or function.__name__
    signature, hints = _read(function)
    try:
        bound = signature.bind_partial(*given, **keywords).arguments
    except TypeError as error:
        raise InvalidInput(f'invalid arguments for "{name}": {error}') from None
    # The tool is given a turn and an event of its own.
    args = {key: value for key, value in bound.items() if not _is_live(key, hints)}
    return name, args, None, hints.get("return", Any)


def _is_live(parameter: str, hints: Mapping[str, Any]) -> bool:
    if parameter not in hints:
        return parameter in ("turn", "event")
    hint = typing.get_origin(hints[parameter]) or hints[parameter]
    return hint is Event or getattr(hint, "__module__", "") == "quiesce._edge._turn"


def _read(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    """To read them takes longer than the rest of a call, so they are kept. A wrapper copies what its function keeps."""
    kept = vars(function).setdefault("_quiesce_read", {})
    form = id(vars(function)), inspect.ismethod(function)
    if form not in kept:
        kept[form] = inspect.signature(function), typing.get_type_hints(function, include_extras=True)
    found: tuple[inspect.Signature, dict[str, Any]] = kept[form]
    return found


def result_type(function: Callable[..., Any]) -> Any:
    return _read(function)[1].get("return", Any)


def note_handler(function: Callable[..., Any], name: str) -> None:
    vars(function)["_quiesce_handler"] = name
    _handler_names[_origin(function)] = name


def note_plugin_elsewhere(module: str, name: str) -> None:
    _plugins_elsewhere[module] = name


def handler_name(function: Callable[..., Any]) -> str:
    """The name of a `@handler` or `@on` function's handler, even in a process that has not loaded its plugin."""
    marks = [mark for mark in marks_of(function) if mark.kind in ("handler", "trigger")]
    if not marks:
        raise InvalidInput(f"{_described(function)} is no handler: mark it with @handler, or give a handler's name")
    given = next((mark.options["name"] for mark in marks if mark.kind == "handler"), None)
    name: str | None = given or vars(function).get("_quiesce_handler") or _handler_names.get(_origin(function))
    return name or f"{_plugin_of(function)}.{function.__name__}"


def _plugin_of(function: Callable[..., Any]) -> str:
    module, qualified_name = _origin(function)
    for known, name in _plugins_elsewhere.items():
        if f"{module}.".startswith(f"{known}."):
            return name
    installed = entry_points("quiesce")
    for name, point in installed.items():
        if f"{module}.".startswith(f"{point.module}."):
            return name
    if not module.isidentifier() or "." in qualified_name:
        problem = f"the plugin of {_described(function)} is not loaded here, so its handler's name is not known"
        raise InvalidInput(f"{problem}: give it one with @handler(name=...)")
    return f"local-{module}" if module in installed else module


def _origin(function: Callable[..., Any]) -> tuple[str, str]:
    module = getattr(function, "__module__", None) or ""
    return module.removeprefix(RENAMED_MODULE), getattr(function, "__qualname__", function.__name__)


def _described(function: Any) -> str:
    return f"{function.__name__}()" if hasattr(function, "__name__") else f"{function!r:.80}"
