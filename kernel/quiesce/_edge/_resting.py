"""Whether a task is at rest: whether only the turn's own tasks could ever wake it.

A blocked task awaits a future, and only code that can reach the future can finish it. So this asks what Python's
garbage collector asks: is the future held by anything but the turn's own tasks? It counts the references that it can
find from those tasks, and compares them with each object's reference count. An object with more is held from outside,
and so is all that it leads to.

The future of a socket, a thread or a sleep is held from outside. So is one that waits for a semaphore which a module or
another turn has. The future of a `gather`, or of a lock that the handler made, is not. The search may stop early, since
a reference that it misses only makes an object look as if it were held from outside.
"""

import asyncio
import gc
import sys
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextvars import Context
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from ._branches import Task, is_idle
from ._places import line_of

_OWN_CODE = (CoroutineType, AsyncGeneratorType, GeneratorType)  # whoever holds one cannot get at its variables
_SEALED = (*_OWN_CODE, Context)  # a task lends its context to whatever it awaits, only to be woken in it
_NEVER_OWN = (type, ModuleType, asyncio.AbstractEventLoop)
_KERNEL = __name__.rpartition("._edge")[0] + "._"
_HOLD_A_TOOL = ("Tool", "Call", "LiveCall")  # a turn may make its own tools. The kernel's other objects lead away.
_CONTAINERS = (list, tuple, dict, set, deque)
_OBJECTS_A_TASK = 60


def first_at_work(tasks: Collection[Task], resting: Collection[Task], held: list[object], effort: int) -> Task | None:
    """One of a turn's `tasks` that something outside it may wake, if there is any.

    Those in `resting` are known to wait for the kernel. `held` are tuples of what the turn's timers
    hold. The search looks at about `effort` objects.
    """
    awaited: dict[Task, int] = {}
    for task in tasks:
        if task in resting or task.done() or is_idle(task):
            continue
        future = getattr(task, "_fut_waiter", None)
        if future is None or future.done():
            return task
        if future not in tasks:
            awaited[task] = id(future)
    future = None
    if not awaited:
        return None
    own = _held_only_by([*tasks, *held], effort + _OBJECTS_A_TASK * len(tasks), longest=64 + 4 * len(tasks))
    return next((task for task, future_id in awaited.items() if future_id not in own), None)


def _held_only_by(roots: list[Any], most: int, longest: int) -> set[int]:
    """The ids of the objects that the roots lead to, and that nothing else does."""
    objects, leads_to = _reach(roots, most, longest)
    references = Counter(target for targets in leads_to.values() for target in targets)
    sealed = {*map(id, roots), *(key for key in objects if isinstance(objects[key], _SEALED))}
    objects[0] = []  # nothing else holds it, so its count is that of this search's own references
    by_this_search = sys.getrefcount(objects[0])
    shared = [key for key in objects if sys.getrefcount(objects[key]) - by_this_search > references[key]]
    for key, each in objects.items():
        for weak in weakref.getweakrefs(each):  # it is in no count, and yet its holder can get at the object
            if id(weak) in objects:
                leads_to.setdefault(id(weak), []).append(key)
            else:
                shared.append(key)
    shared = [key for key in shared if key not in sealed]
    own = objects.keys() - shared
    while shared:
        for target in leads_to.get(shared.pop(), ()):
            if target in own and target not in sealed:
                own.remove(target)
                shared.append(target)
    return own


def _reach(roots: list[Any], most: int, longest: int) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """The objects near the roots, and the references among them, all by id."""
    objects = {id(root): root for root in roots}
    leads_to: dict[int, list[int]] = {}
    queue = deque(roots)
    while queue and len(leads_to) < most:
        holder = queue.popleft()
        targets = leads_to[id(holder)] = []
        for each in _held_by(holder):
            if id(each) not in objects:
                if not _may_be_own(each, longest):
                    continue
                objects[id(each)] = each
                if isinstance(each, _OWN_CODE):  # a task's whole stack comes before its variables
                    queue.appendleft(each)
                else:
                    queue.append(each)
            targets.append(id(each))
    return objects, leads_to


def _held_by(holder: Any) -> Iterable[Any]:
    if isinstance(holder, FunctionType):  # but not its module's globals
        return holder.__closure__, holder.__defaults__, holder.__kwdefaults__, holder.__dict__
    return gc.get_referents(holder)


def _may_be_own(each: Any, longest: int) -> bool:
    if not gc.is_tracked(each) or isinstance(each, _NEVER_OWN):
        return False
    if isinstance(each, asyncio.Future):
        return not hasattr(each, "get_coro") or each.done()  # a task that is no root is someone else's
    if type(each) in _CONTAINERS:
        return len(each) <= longest  # a longer one holds data, and not waiters
    return not str(type(each).__module__).startswith(_KERNEL) or type(each).__name__ in _HOLD_A_TOOL


def is_behind_a_lock(task: Task) -> bool:
    """Or behind a pool, which is often a queue."""
    names = (frame.f_code.co_qualname for frame in _stack_of(task.get_coro()))
    return any(name == "Queue.get" or ".acquire" in name for name in names)


def place_of(task: Task) -> str:
    """The line at which a task's own code is blocked."""
    frames = list(_stack_of(task.get_coro()))
    own = [
        frame
        for frame in frames
        if not frame.f_globals.get("__name__", "").startswith(("asyncio", "anyio", "contextlib"))
    ]
    return str(line_of((own or frames)[-1])) if frames else "its start"


def _stack_of(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None and not isinstance(awaitable, asyncio.Future):
        frame = getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None)
        if frame:
            yield frame
            awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
        else:  # the step of an async generator shows only the collector what it belongs to
            awaitable = next((each for each in gc.get_referents(awaitable) if hasattr(each, "ag_frame")), None)
