"""The tasks that one frame's code runs in, each with a name that is the same on every attempt.

A task is named after the one that started it, its function, and its count among those that share both. So a task that
some library starts only now and then changes no other's name.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import Context
from itertools import count
from typing import Any, NamedTuple

from .._values import _json
from ._places import calling_line

Task = asyncio.Task[Any]
FIRST = "."  # the name of the task in which the frame's code began
_DEFAULT_NAME = re.compile(r"Task-\d+")
_NAME_LENGTH = 8
_DEEPEST = 8  # below this a name stops growing, or a chain of tasks would give each a longer one
_numbers = count()


class Branch:
    def __init__(self, task: Task | None, parent: "Branch | None", line: str | None) -> None:
        self.task = task
        self.parent = parent
        self.line = line  # that started it
        self.number = next(_numbers)
        self.name = FIRST
        self.counts: dict[bytes, int] = {}  # of its steps, by their kind
        self.started = Counter[str]()  # the tasks that it has started, by their function


class Origin(NamedTuple):
    parent: Branch
    line: str | None


class Branches:
    def __init__(self, first: Task, counts: dict[bytes, int]) -> None:
        self._first = Branch(first, None, None)
        self._first.counts = counts
        self._by_task = {first: self._first}
        self._by_name = {FIRST: self._first}
        self._unnamed: list[Branch] = []

    def __contains__(self, task: object) -> bool:
        return task in self._by_task

    def __iter__(self) -> Iterator[Task]:
        return iter(self._by_task)

    def origin(self) -> Origin:
        """Of a task that is being made now."""
        parent = self._by_task.get(running_task(), self._first)  # type: ignore[arg-type]
        return Origin(parent, calling_line() or parent.line)

    def add(self, task: Task, origin: Origin) -> None:
        """Called while the task is being made, which is before it has been given its own name."""
        branch = Branch(task, origin.parent, origin.line)
        self._by_task[task] = branch
        self._unnamed.append(branch)
        task.add_done_callback(self._remove, context=Context())

    def next_hash(self, frame_id: str, coroutine: Any, name: object) -> int:
        parent = self.current() or self._first
        function = f"{getattr(coroutine, '__qualname__', '')} {str(name).rpartition('.')[2]}"
        parent.started[function] += 1
        return int(_json.digest(f"{frame_id} {parent.name} {function} {parent.started[function]}".encode())[:15], 16)

    def current(self) -> Branch | None:
        """None in a task that some other code started."""
        self._name_new_ones()
        return self._by_task.get(running_task())  # type: ignore[arg-type]

    def is_running(self, name: str) -> bool:
        return name in self._by_name

    def in_order(self, tasks: Iterable[Task]) -> list[Task]:
        """That in which they were started."""
        return sorted(tasks, key=lambda task: self._by_task[task].number if task in self._by_task else -1)

    def may_still_come(self, name: str, asker: str) -> bool:
        """Whether a branch is running, or one that may yet start it, other than the asker and those above it."""
        self._name_new_ones()
        while name and not asker.startswith(name):
            if name in self._by_name:
                return True
            name = name[:-_NAME_LENGTH]
        return False

    def _remove(self, task: Task) -> None:
        self._name_new_ones()
        branch = self._by_task.pop(task)
        branch.task = None
        self._by_name.pop(branch.name, None)

    def _name_new_ones(self) -> None:
        for branch in self._unnamed:
            assert branch.task and branch.parent
            function = _function_of(branch.task)
            parent = branch.parent
            parent.started[function] += 1
            own = _json.digest(f"{parent.name} {function} {parent.started[function]}".encode())
            branch.name = parent.name[: len(FIRST) + _DEEPEST * _NAME_LENGTH] + own[:_NAME_LENGTH]
            branch.parent = None
            self._by_name[branch.name] = branch
        self._unnamed.clear()


def are_related(one: str, other: str) -> bool:
    """Whether one of two branches is the other, or led to it. One that has no name may be any."""
    return one.startswith(other) or other.startswith(one)


def running_task() -> Task | None:
    """None in the thread of a plain `def` tool."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def is_idle(task: Task) -> bool:
    """Its author's word that the turn need not stay awake for it."""
    return task.get_name().startswith("idle")


def _function_of(task: Task) -> str:
    if _DEFAULT_NAME.fullmatch(task.get_name()):
        return str(getattr(task.get_coro(), "__qualname__", ""))
    return task.get_name().rpartition(".")[2]  # anyio's holds the module, whose name a reload may change
