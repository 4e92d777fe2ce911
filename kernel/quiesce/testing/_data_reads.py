"""What a handler's source reads of its typed event: whether that exists, and of which type it is."""

import ast
import inspect
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from .. import suggest
from .._values._subject import missing_field
from ._guessing import declared_types, path_into_data, tree_of


class _MissingAttributeError(Exception):
    """No value of the type has it."""


def unknown_fields(functions: Iterable[Any]) -> Iterator[str]:
    """What these handlers read of their event's data, and none of the types that they declare for it has."""
    for function in functions:
        kinds = declared_types(function).values()
        if not kinds:
            continue
        problems: dict[str, str] = {}  # each with its shortest expression, which comes last
        for node in ast.walk(tree_of(function)):
            if isinstance(node, ast.expr) and _is_of_the_data(node, function):
                found = [_missing_in(kind, node) for kind in kinds]
                if all(found):
                    problems[str(found[0])] = ast.unparse(node)
        yield from (f"{function.__name__}() reads {read}, but {problem}" for problem, read in problems.items())


def types_read(function: Any, node: ast.expr) -> list[Any]:
    """The types that an expression in a handler with an `Event[T]` may have. `Any` if that is not known."""
    kind = function and declared_types(function).get(">")
    try:
        return _types_of(node, kind) if kind and _is_of_the_data(node, function) else [Any]
    except _MissingAttributeError:
        return [Any]


def _is_of_the_data(node: ast.expr, function: Any) -> bool:
    parameters = inspect.signature(function).parameters.items()
    events = [name for name, each in parameters if name == "event" or "Event" in str(each.annotation)]
    return ast.unparse(node).startswith(tuple(f"{name}.data" for name in events))


def _missing_in(kind: Any, node: ast.expr) -> str | None:
    if isinstance(node, ast.Subscript):
        return missing_field(kind, path_into_data(node) or ())
    try:
        _types_of(node, kind)
    except _MissingAttributeError as error:
        return str(error)
    return None


def _types_of(node: ast.expr, data: Any) -> list[Any]:
    match node:
        case ast.Attribute(value=ast.Name(), attr="data"):
            return _alternatives(data)
        case ast.Attribute(value=inner, attr=name):
            return _attribute_types(_types_of(inner, data), name)
        case ast.Subscript(value=inner, slice=index) if not isinstance(index, ast.Slice):
            return [each for kind in _types_of(inner, data) for each in _alternatives(_item_type(kind))]
    return [Any]


def _alternatives(kind: Any) -> list[Any]:
    """Without None, which code may have ruled out."""
    origin = typing.get_origin(kind)
    if origin is Annotated:
        return _alternatives(typing.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(kind) if member is not type(None) for each in _alternatives(member)]
    return [kind]


def _item_type(kind: Any) -> Any:
    arguments = typing.get_args(kind)
    return arguments[-1] if arguments and typing.get_origin(kind) in (list, dict) else Any


def _attribute_types(kinds: list[Any], name: str) -> list[Any]:
    found = [each for kind in kinds for each in _attribute_type(kind, name)]
    if not found:
        raise _MissingAttributeError(f'{kinds[0].__name__} has no "{name}".{suggest(name, _fields_of(kinds[0]))}')
    return found


def _attribute_type(kind: Any, name: str) -> list[Any]:
    """Only a class with fields is judged. A plain `Event` has a dict, whatever its subject's type."""
    if not isinstance(kind, type) or issubclass(kind, dict) or not _fields_of(kind):
        return [Any]
    if name in _fields_of(kind):
        try:
            return _alternatives(typing.get_type_hints(kind)[name])
        except (NameError, TypeError):
            return [Any]
    if getattr(kind, "model_config", {}).get("extra") == "allow":
        return [Any]
    is_member = any(name in vars(each) for each in (*kind.__mro__, dict))
    return [Any] if is_member or _may_set(kind, name) else []


def _fields_of(kind: type) -> list[str]:
    return [name for each in kind.__mro__ for name in inspect.get_annotations(each)]


def _may_set(kind: type, name: str) -> bool:
    """As `__post_init__` may, beyond the fields."""
    methods = [member for each in kind.__mro__ for member in vars(each).values() if inspect.isfunction(member)]
    return any(name in method.__code__.co_names for method in methods if method.__name__ == "__post_init__")
