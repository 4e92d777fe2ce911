"""Names in a plugin's source that stand for nothing: tools, their arguments, handlers, and fields in templates.

It reads the source, so it also sees the branches that no trial reaches. Only names that are written out are checked.
"""

import ast
import inspect
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .. import Generation, InvalidInput, Trigger, suggest
from .._mounts._marked import marks_of
from .._values._event import matches
from .._values._subject import check_templates
from ._arguments import argument_problems

Function = ast.FunctionDef | ast.AsyncFunctionDef


def unknown_names(place: Path, mounts: Generation, elsewhere: Collection[str], marked: Iterable[Any]) -> Iterator[str]:
    """In a file or a package. `elsewhere` are patterns for the names that only other workers have."""
    codes = {function: getattr(inspect.unwrap(function), "__code__", None) for function in marked}
    by_place = {(Path(code.co_filename), code.co_firstlineno): each for each, code in codes.items() if code}
    for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
        tree = ast.parse(file.read_bytes())
        tree = _WrittenOut(tree).visit(tree)
        # Code that asks whether a name is mounted can do without it, and some mount one only if they are configured to.
        optional = [*elsewhere, *filter(None, map(_optional_name, ast.walk(tree)))]
        problems: dict[str, None] = {}
        for function in (node for node in ast.walk(tree) if isinstance(node, Function)):
            handler = by_place.get((file, [*function.decorator_list, function][0].lineno))
            for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
                for problem in _problems_of(call, function, handler, mounts, optional):
                    problems[f"{file.name}:{call.lineno}: {problem}"] = None
        yield from problems


class _WrittenOut(ast.NodeTransformer):
    """Puts constant texts and renamed imports in place of their names, and `{...}` in place of `dict(...)`."""

    def __init__(self, tree: ast.Module) -> None:
        self._meanings: dict[str, ast.expr] = {}
        for statement in tree.body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str()) as text)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str()) as text)
                ):
                    self._meanings[name] = text
                case ast.ImportFrom(module="quiesce", names=aliases):
                    self._meanings |= {alias.asname: ast.Name(alias.name) for alias in aliases if alias.asname}
        for bound, times in Counter(map(_name_bound_by, ast.walk(tree))).items():
            if bound and times > 1:
                self._meanings.pop(bound, None)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._meanings.get(node.id, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if getattr(node.func, "id", None) != "dict" or node.args:
            return node
        keys: list[ast.expr | None] = [ast.Constant(each.arg) if each.arg else None for each in node.keywords]
        return ast.Dict(keys, [each.value for each in node.keywords])


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name
    return None


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _optional_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Compare) and getattr(node.comparators[0], "attr", None) in ("tools", "handlers"):
        return _text(node.left)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("Tool", "Handler"):
        return _text(_argument(node, "name", 0))
    return None


def _argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _class_of(receiver: ast.expr, function: Function) -> str:
    """By its annotation, or else by the names that a turn and a kernel usually have."""
    if isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute):
        return _class_of(receiver.func.value, function) if receiver.func.attr == "with_context" else ""
    name = getattr(receiver, "id", None) or getattr(receiver, "attr", "")
    for parameter in [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]:
        if parameter.arg == name and parameter.annotation:
            words = re.findall(r"\w+\b(?!\.)", ast.unparse(parameter.annotation))
            return " ".join(word for word in words if word not in ("Optional", "None"))
    return name.lstrip("_").capitalize()


def _problems_of(
    call: ast.Call, function: Function, marked: Any, mounts: Generation, optional: list[str]
) -> Iterator[str]:
    if not isinstance(call.func, ast.Attribute):
        return
    method = f"{_class_of(call.func.value, function)}.{call.func.attr}"
    tool = None
    handler = None
    if method in ("Turn.call", "Turn.undo"):
        tool = _text(_argument(call, "name", 0))
    elif method == "Turn.send":
        handler = _text(_argument(call, "handler"))
    elif method in ("Kernel.run", "Kernel.send", "Kernel.stream"):
        handler = _text(_argument(call, "handler", 0))
    for kind, name, known in [("tool", tool, mounts.tools), ("handler", handler, mounts.handlers)]:
        if name and name not in known and not any(fnmatchcase(name, pattern) for pattern in optional):
            yield f'there is no {kind} "{name}".{suggest(name, known)}'
    if tool and tool in mounts.tools:
        yield from argument_problems(mounts.tools[tool], _argument(call, "args", 1) or ast.Dict([], []), marked)


def trigger_problems(
    trigger: Trigger, more: list[str], mounts: Generation, elsewhere: Collection[str], marked: Iterable[Any]
) -> Iterator[str]:
    """`more` are its further templates. Its data has its handler's type, or that of a subject that `marked` declare."""
    handler = mounts.handlers.get(trigger.handler)
    if handler is None and not any(fnmatchcase(trigger.handler, pattern) for pattern in elsewhere):
        hint = suggest(trigger.handler, mounts.handlers)
        yield f'trigger "{trigger.name}" names the handler "{trigger.handler}", which does not exist.{hint}'
    subjects = [mark.options for function in marked for mark in marks_of(function) if mark.kind == "trigger"]
    kinds = [each["data_type"] for each in subjects if matches(each["subject"], trigger.subject)]
    if handler and handler.data_type is not Any:
        kinds = [handler.data_type]
    try:
        for kind in kinds:
            check_templates(trigger, kind, *more)
    except InvalidInput as error:
        yield str(error)
