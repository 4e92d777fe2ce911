"""What the type checker lets through, but would fail or mislead once the program had begun to have effects."""

import ast
import io
import re
import tokenize
from collections.abc import Collection, Iterator

from ._sandbox import refusal

_LONGEST = 100_000
_ESCAPES = {"eval", "exec", "compile", "globals", "locals", "__import__", "no_type_check", "TYPE_CHECKING"}
_UNSUPPORTED_NAMES = {"TypedDict", "asdict", "wait_for", "property", "staticmethod", "classmethod"}
_UNSUPPORTED = {ast.Yield: "yield", ast.YieldFrom: "yield", ast.Delete: "del", ast.AsyncWith: "async with"}
_CONTAINERS = (ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.Starred, ast.IfExp)
_IGNORE = re.compile(r"\b(type|ty)\s*:\s*ignore")


def parse(code: str) -> ast.Module:
    if len(code) > _LONGEST:
        raise refusal([f"it is longer than {_LONGEST:,} characters"])
    try:
        return ast.parse(code)
    except SyntaxError as error:
        raise refusal([f"line {error.lineno}: {error.msg}"]) from None
    except (ValueError, RecursionError, MemoryError):
        raise refusal(["it is nested too deeply, or is not text"]) from None


def lint(code: str, tree: ast.Module, tools: Collection[str]) -> None:
    comments = [t for t in tokenize.generate_tokens(io.StringIO(code).readline) if t.type == tokenize.COMMENT]
    problems = [(t.start[0], "ignore comments are not allowed") for t in comments if _IGNORE.search(t.string)]
    problems += [(getattr(node, "lineno", 1), text) for node in ast.walk(tree) for text in _unsupported(node)]
    problems += _unawaited(tree, tools)
    if problems:
        raise refusal([f"line {line}: {text}" for line, text in sorted(set(problems))])


def _unsupported(node: ast.AST) -> Iterator[str]:
    what = _UNSUPPORTED.get(type(node))
    if what:
        yield f"{what} is not supported"
    elif isinstance(node, ast.Name) and node.id in _ESCAPES:
        yield f"{node.id} is not allowed"
    elif isinstance(node, ast.alias) and node.name in _ESCAPES | _UNSUPPORTED_NAMES:
        yield f"{node.name} is not supported"
    elif isinstance(node, ast.Attribute) and node.attr in {"TypedDict", "asdict", "wait_for", "no_type_check"}:
        yield f"{node.attr} is not supported"
    elif isinstance(node, ast.keyword) and node.arg == "return_exceptions":
        yield "return_exceptions is not supported: catch the error inside each coroutine"
    elif isinstance(node, ast.ClassDef):
        if any(ast.unparse(base).endswith(("Error", "Exception")) for base in node.bases):
            yield "exception subclasses are not supported"
        if any(getattr(member, "decorator_list", None) for member in node.body):
            yield "decorated methods are not supported"


def _unawaited(tree: ast.Module, tools: Collection[str]) -> Iterator[tuple[int, str]]:
    """A call starts when it is made, so one that is never awaited would run unseen."""
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    consumers: list[ast.AST] = [
        node for node in ast.walk(tree) if isinstance(node, (ast.Await, ast.For, ast.comprehension))
    ]
    consumers += [node for node in ast.walk(tree) if isinstance(node, ast.Call) and "gather" in ast.unparse(node.func)]
    used = {name.id for node in consumers for name in ast.walk(node) if isinstance(name, ast.Name)}
    for call in ast.walk(tree):
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in tools):
            continue
        holder = parents[call]
        while isinstance(holder, _CONTAINERS):
            holder = parents[holder]
        if isinstance(holder, (ast.Assign, ast.AnnAssign)):
            targets = holder.targets if isinstance(holder, ast.Assign) else [holder.target]
            lost = not any(getattr(name, "id", None) in used for target in targets for name in ast.walk(target))
        elif isinstance(holder, ast.Return):
            while not isinstance(holder, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)):
                holder = parents[holder]
            lost = isinstance(holder, ast.AsyncFunctionDef)
        else:
            lost = isinstance(holder, (ast.Expr, ast.FormattedValue, ast.keyword, ast.If, ast.Compare))
        if lost:
            yield call.lineno, f"{call.func.id}(...) is never awaited"
