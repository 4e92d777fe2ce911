"""The tasks that one frame's code runs in, each with a name that is the same on every attempt.

A task is named after the one that started it, its function, and its count among those that share both. So a task that
some library starts only now and then changes no other's name.

A framework may start a hundred tasks in a turn, and few of them make a call. So a name is made when it is needed.
"""

import asyncio
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from .._values import _json
from ._places import Place, calling_place

Task = asyncio.Task[Any]
FIRST = "."  # the name of the task in which the frame's code began
_NAME_LENGTH = 8
_DEEPEST = 8  # below this a name stops growing, or a chain of tasks would give each a longer one
_FEWEST_TO_PRUNE = 32
_numbers = count()


class Branch:
    __slots__ = ("_name", "_own", "counts", "hashed", "number", "parent", "place", "started", "task")

    def __init__(self, task: Task | None, parent: "Branch | None", place: Place | None) -> None:
        self.task = task  # until it is pruned
        self.parent = parent  # until it has its name
        self.place = place  # that started it
        self.number = next(_numbers)
        self.counts: dict[bytes, int] = {}  # of its steps, by their kind
        self.started: dict[str, int] = {}  # the tasks that it has started, by their function
        self.hashed: dict[str, int] = {}  # the same, by what is known of each before it is made
        self._name = FIRST
        self._own = ""  # its function, and its count among its parent's tasks of that function

    def count_in(self) -> None:
        assert self.task and self.parent
        function = _function_of(self.task)
        started = self.parent.started
        started[function] = started.get(function, 0) + 1
        self._own = f"{function} {started[function]}"

    def name(self) -> str:
        unnamed = []
        branch = self
        while branch.parent:
            unnamed.append(branch)
            branch = branch.parent
        for each in reversed(unnamed):
            each._name_after(branch._name)  # noqa: SLF001
            branch = each
        return self._name

    def _name_after(self, parent: str) -> None:
        own = _json.digest(f"{parent} {self._own}".encode())
        self._name = parent[: len(FIRST) + _DEEPEST * _NAME_LENGTH] + own[:_NAME_LENGTH]
        self.parent = None

    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()


class Origin(NamedTuple):
    parent: Branch
    place: Place | None


class Branches:
    def __init__(self, first: Task, counts: dict[bytes, int]) -> None:
        self._first = Branch(first, None, None)
        self._first.counts = counts
        self._loop = first.get_loop()
        self._by_task = {first: self._first}  # with those that have ended since the last pruning
        self._by_name = {FIRST: self._first}
        self._uncounted: list[Branch] = []
        self._unlisted: list[Branch] = []  # in `_by_name`
        self._prune_at = _FEWEST_TO_PRUNE
        self._far_counts = {FIRST: counts}  # of the branches of code in another process, by their names

    def __contains__(self, task: object) -> bool:
        return task in self._by_task

    def __iter__(self) -> Iterator[Task]:
        """The tasks that have not ended."""
        return (task for task in self._by_task if not task.done())

    def origin(self) -> Origin:
        """Of a task that is being made now."""
        parent = self._starter()
        return Origin(parent, calling_place() or parent.place)

    def _starter(self) -> Branch:
        return self._by_task.get(asyncio.current_task(self._loop), self._first)  # type: ignore[arg-type]

    def add(self, task: Task, origin: Origin) -> None:
        """Called while the task is being made, which is before it has been given its own name."""
        self._count_new_ones()
        if len(self._by_task) >= self._prune_at:
            self.prune()
        branch = Branch(task, origin.parent, origin.place)
        self._by_task[task] = branch
        self._uncounted.append(branch)

    @contextmanager
    def acting_as(self, name: str, place: Place | None) -> Iterator[None]:
        """The running task makes its steps as a branch of code in another process."""
        task = asyncio.current_task(self._loop)
        assert task
        own = self._by_task[task]
        branch = self._by_task[task] = Branch(task, None, place)
        branch._name = name  # noqa: SLF001
        branch.counts = self._far_counts.setdefault(name, {})
        try:
            yield
        finally:
            self._by_task[task] = own

    def next_hash(self, frame_id: str, coroutine: Any, name: object) -> int:
        parent = self._starter()
        function = f"{getattr(coroutine, '__qualname__', '')} {str(name).rpartition('.')[2]}"
        number = parent.hashed[function] = parent.hashed.get(function, 0) + 1
        above = 0 if parent is self._first else getattr(parent.task, "seed", 0)
        return zlib.crc32(f"{frame_id} {function} {number}".encode(), above)

    def of(self, task: Task) -> Branch | None:
        """None for a task that some other code started."""
        self._count_new_ones()
        return self._by_task.get(task)

    def is_running(self, name: str) -> bool:
        self._count_new_ones()
        for branch in self._unlisted:
            if branch.is_running():
                self._by_name[branch.name()] = branch
        self._unlisted.clear()
        return name in self._by_name and self._by_name[name].is_running()

    def in_order(self, tasks: Iterable[Task]) -> list[Task]:
        """That in which they were started."""
        return sorted(tasks, key=lambda task: self._by_task[task].number if task in self._by_task else -1)

    def may_still_come(self, name: str, asker: str) -> bool:
        """Whether a branch is running, or one that may yet start it, other than the asker and those above it."""
        while name and not asker.startswith(name):
            if self.is_running(name):
                return True
            name = name[:-_NAME_LENGTH]
        return False

    def prune(self) -> None:
        """Let go of the tasks that have ended, and so of their results."""
        ended = [task for task in self._by_task if task.done() and task is not self._first.task]
        if ended:
            self._count_new_ones()
            for task in ended:
                self._by_task.pop(task).task = None
            self._unlisted = [branch for branch in self._unlisted if branch.task]
            self._by_name = {name: branch for name, branch in self._by_name.items() if branch.task}
            for branch in self._unlisted:
                if branch.parent and branch.parent.task is None:  # or a chain of tasks would keep all its links
                    branch.name()
        self._prune_at = 2 * len(self._by_task) + _FEWEST_TO_PRUNE

    def _count_new_ones(self) -> None:
        for branch in self._uncounted:
            branch.count_in()
        self._unlisted += self._uncounted
        self._uncounted.clear()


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
    name = task.get_name()
    if name.startswith("Task-") and name[5:].isdecimal():
        return str(getattr(task.get_coro(), "__qualname__", ""))
    return name.rpartition(".")[2]  # anyio's holds the module, whose name a reload may change
