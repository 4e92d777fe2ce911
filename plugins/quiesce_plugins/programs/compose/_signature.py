"""The contract of a saved program, read from its source without running it."""

import ast
from functools import reduce
from operator import or_
from typing import Any, Literal

import msgspec

from quiesce import json_schema
from quiesce.contracts.programs import Signature

from ._lint import parse
from ._sandbox import refusal

_PLAIN: dict[str, Any] = {"str": str, "int": int, "float": float, "bool": bool, "list": list, "dict": dict, "Any": Any}


def signature_of(code: str) -> Signature:
    """The last function of the code is the tool."""
    body = parse(code).body
    function = body[-1] if body else None
    if not isinstance(function, ast.AsyncFunctionDef):
        raise refusal(["it must end with the `async def` that is to be the tool"])
    spec = function.args
    if spec.posonlyargs or spec.vararg or spec.kwarg:
        raise refusal([f"line {function.lineno}: every parameter must have a name that can be passed"])
    defaults = [*[None] * (len(spec.args) - len(spec.defaults)), *spec.defaults, *spec.kw_defaults]
    fields: list[Any] = [
        (parameter.arg, _type(parameter.annotation, parameter), *([] if default is None else [_default(default)]))
        for parameter, default in zip([*spec.args, *spec.kwonlyargs], defaults, strict=True)
    ]
    try:
        inputs = json_schema(msgspec.defstruct("arguments", fields, kw_only=True, forbid_unknown_fields=True))
        outputs = json_schema(_type(function.returns, function))
    except (TypeError, ValueError) as error:
        raise refusal([f"line {function.lineno}: {error}"]) from None
    del inputs["title"]
    return Signature(function.name, ast.get_docstring(function) or "", inputs, outputs)


def _default(node: ast.expr) -> Any:
    try:
        value = ast.literal_eval(node)
    except ValueError:
        raise refusal([f"line {node.lineno}: a default must be a literal"]) from None
    return msgspec.field(default_factory=lambda: value) if isinstance(value, (list, dict)) else value


def _type(node: ast.expr | None, owner: ast.arg | ast.AsyncFunctionDef) -> Any:
    match node:
        case ast.Constant(None):
            return type(None)
        case ast.Name(name) if name in _PLAIN:
            return _PLAIN[name]
        case ast.BinOp(left, ast.BitOr(), right):
            return _type(left, owner) | _type(right, owner)
        case ast.Subscript(ast.Name("list"), item):
            return list[_type(item, owner)]  # type: ignore[misc]
        case ast.Subscript(ast.Name("dict"), ast.Tuple([ast.Name("str"), value])):
            return dict[str, _type(value, owner)]  # type: ignore[misc]
        case ast.Subscript(ast.Name("Optional"), inner):
            return _type(inner, owner) | None
        case ast.Subscript(ast.Name("Literal"), choices):
            return reduce(or_, (Literal[_default(c)] for c in getattr(choices, "elts", [choices])))
    what = f'"{owner.arg}"' if isinstance(owner, ast.arg) else "the result"
    raise refusal([f"line {owner.lineno}: {what} needs a type made of {', '.join(_PLAIN)}, Literal, None and |"])
