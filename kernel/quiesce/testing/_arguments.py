"""The arguments of a call by name, as its source writes them, against the tool's own check."""

import ast
from collections.abc import Iterator
from random import Random
from typing import Any

from .. import Tool, suggest
from .._values import _json
from ._data_reads import types_read
from ._samples import Samples

# A value of each type, of the sort that a lenient parameter of another type is likeliest to take.
_PROBES: dict[Any, tuple[str, Any]] = {
    str: ("string", "1"),
    int: ("integer", 1),
    float: ("number", 1.0),
    bool: ("boolean", True),
}


def argument_problems(tool: Tool, args: ast.expr, handler: Any) -> Iterator[str]:
    """`handler` is the marked function that makes the call, or None."""
    if not isinstance(args, ast.Dict):
        return
    schema = tool.input_schema
    given = [key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None for key in args.keys]
    known = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    for name, value in zip(given, args.values, strict=True):
        if name and name in known:
            yield from _value_problems(tool, name, value, handler)
        elif name and is_closed:
            yield f'"{tool.name}" takes no "{name}".{suggest(name, known)}'
    if None not in given:
        yield from (f'"{tool.name}" needs "{name}"' for name in schema.get("required", ()) if name not in given)


def _value_problems(tool: Tool, name: str, node: ast.expr, handler: Any) -> Iterator[str]:
    """The value is put among made-up arguments that the tool takes, so a refusal can only be of the value."""
    others = Samples().of(tool.input_schema, Random(0))
    if not isinstance(others, dict) or _refusal(tool, others):
        return
    try:
        values = [_json.copy(ast.literal_eval(node), "it")]
    except (ValueError, TypeError):
        values = _probes(tool.input_schema["properties"][name], node, handler)
    refusals = [_refusal(tool, others | {name: value}) for value in values]
    if refusals and all(refusals):
        yield f'"{tool.name}" cannot take {ast.unparse(node):.80} as "{name}": {refusals[0]}'


def _probes(schema: Any, node: ast.expr, handler: Any) -> list[Any]:
    """For a value of which only the type is known. There are none if some value of that type may fit."""
    kinds = [str] if isinstance(node, ast.JoinedStr) else types_read(handler, node)
    wanted = schema.get("type") if isinstance(schema, dict) else None
    if not isinstance(wanted, str) or not all(isinstance(kind, type) and kind in _PROBES for kind in kinds):
        return []
    probes = dict(_PROBES[kind] for kind in kinds)
    if wanted in probes or (wanted == "number" and "integer" in probes):
        return []
    return [*probes.values()]


def _refusal(tool: Tool, args: dict[str, Any]) -> str | None:
    try:
        tool.validate(args)
    except Exception as error:  # a validator is the plugin's code, and may raise anything
        return str(error) or type(error).__name__
    return None
