"""Which branches of the application's own code its turns have taken."""

import ast
import asyncio
import dis
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from .._storage._waking import task_owner
from ._mishaps import is_in_a_turn
from ._plans import Outcome, replaced

_RETURNED = 0  # in place of a line
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Arc(NamedTuple):
    file: str
    before: int
    line: int


class Tracer:
    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._files: dict[str, bool] = {}

    @contextmanager
    def tracing(self, outcome: Outcome) -> Iterator[None]:
        """Add each step from one line to another to what the outcome has reached."""
        files = self._files
        reached = outcome.reached

        def enter(frame: FrameType, event: str, argument: Any) -> Any:
            file = frame.f_code.co_filename
            is_own = files.get(file)
            if is_own is None:
                is_own = files[file] = self._is_own(file)
            if not is_own or not is_in_a_turn():
                return None
            before = frame.f_lineno

            def follow(frame: FrameType, event: str, argument: Any) -> Any:
                nonlocal before
                if event == "line":
                    reached.add(Arc(file, before, frame.f_lineno))
                    before = frame.f_lineno
                elif event == "return" and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                    reached.add(Arc(file, before, _RETURNED))
                return follow

            return follow

        with ExitStack() as stack:
            stack.callback(sys.settrace, sys.gettrace())
            stack.callback(threading.settrace, threading.gettrace())
            threading.settrace(enter)
            if sys.version_info < (3, 12):  # later versions trace cheaply, and are slow to switch
                stack.enter_context(replaced(asyncio.Handle, "_run", _tracing_only_turns(enter)))
            else:
                sys.settrace(enter)
            yield


def _tracing_only_turns(trace: Callable[..., Any]) -> Callable[[Any], None]:
    """All code runs at a third of its speed while any is traced."""
    run = asyncio.Handle._run  # noqa: SLF001

    def run_traced(handle: Any) -> None:
        is_a_handler = type(getattr(handle._callback, "__self__", None)) is asyncio.Task  # noqa: SLF001
        sys.settrace(trace if is_a_handler or handle._context.get(task_owner) else None)  # noqa: SLF001
        run(handle)

    return run_traced


def untaken_branches(reached: Collection[object]) -> list[str]:
    """Of the functions that were entered. A branch inside one that was not taken is not listed again."""
    arcs = [each for each in reached if isinstance(each, Arc)]
    found = []
    for file in sorted({arc.file for arc in arcs}):
        source = _Source([arc for arc in arcs if arc.file == file])
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, _Function) and source.has_run(node.body):
                found += [(Path(file).name, line, text) for line, text in source.untaken(node.body)]
    return [f"{name}:{line}: {text}" for name, line, text in sorted(found)]


class _Source:
    def __init__(self, arcs: list[Arc]) -> None:
        self._arcs = arcs
        self._lines = {arc.line for arc in arcs}

    def has_run(self, block: list[ast.stmt]) -> bool:
        return not self._lines.isdisjoint(_lines_of(block[0], block[-1]))

    def untaken(self, block: list[ast.stmt]) -> Iterator[tuple[int, str]]:
        for node in block:
            if isinstance(node, _Function | ast.ClassDef) or not self.has_run([node]):
                continue
            for line, text, inner in _branches_of(node):
                if self.has_run(inner):
                    yield from self.untaken(inner)
                elif text:
                    yield line, text
            if isinstance(node, ast.If) and not node.orelse and not self._was_passed_over(node):
                yield node.lineno, f"`{_short(node.test)}` was never false"

    def _was_passed_over(self, node: ast.If) -> bool:
        test = _lines_of(node, node.test)
        return any(arc.before in test and arc.line not in _lines_of(node, node) for arc in self._arcs)


def _branches_of(node: ast.stmt) -> Iterator[tuple[int, str, list[ast.stmt]]]:
    """Each block, with what to say if it never ran."""
    if isinstance(node, ast.If | ast.While):
        yield node.lineno, f"`{_short(node.test)}` was never true", node.body
        if node.orelse:
            yield node.lineno, f"`{_short(node.test)}` was never false", node.orelse
    elif isinstance(node, ast.For | ast.AsyncFor):
        yield node.lineno, f"`{_short(node.iter)}` was always empty", node.body
    elif isinstance(node, ast.Match):
        for case in node.cases:
            yield case.pattern.lineno, f"`case {_short(case.pattern)}` never matched", case.body
    elif isinstance(node, ast.With | ast.AsyncWith):
        yield node.lineno, "", node.body
    elif isinstance(node, ast.Try | ast.TryStar):
        for handler in node.handlers:
            caught = _short(handler.type) if handler.type else ""
            yield handler.lineno, f"`except {caught}` never caught anything", handler.body
        for block in filter(None, (node.body, node.orelse, node.finalbody)):
            yield node.lineno, "", block


def _lines_of(first: ast.stmt, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _short(node: ast.AST) -> str:
    text = ast.unparse(node)
    if len(text) > 80:
        return text[:77] + "..."
    return text
