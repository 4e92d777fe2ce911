"""The processes that each call starts, so that a guest can end them with the call, and no others.

They stay in the guest's process group, which dies with the worker. A call's own are known by their parents, and by a
variable that they inherit, which also finds those whose parent has gone. It begins with the guest's own mark, which
finds those that have left the group, when the guest ends.
"""

import functools
import inspect
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "QUIESCE_CALL"
_PROC = Path("/proc")
_GUEST = os.environ.get(VARIABLE, "")
_numbers = count()


class _Running(NamedTuple):
    pid: int
    parent: int
    environment: bytes


class Programs:
    """Of one call."""

    def __init__(self, mark: str | None = None) -> None:
        self.mark = mark or f"{_GUEST}{next(_numbers)}-"
        self.children: set[int] = set()
        self.has_started_one = False  # or has begun to

    def kill(self) -> None:
        """Each is paused first, so that none starts another, or loses its parent, before all are found."""
        found: set[int] = set()
        while self.has_started_one and (more := self._find(found) - found):
            _send(more, signal.SIGSTOP)
            found |= more
        _send(found, signal.SIGKILL)

    def _find(self, known: set[int]) -> set[int]:
        guest = os.getpid()
        variable = f"{VARIABLE}={self.mark}".encode()
        running = list(_running())
        parents = {guest, *(each.pid for each in running if each.parent == guest)}  # one may be a fork server
        found = set()
        for each in running:
            is_child = each.parent in parents and each.pid in self.children
            if is_child or each.parent in known or variable in each.environment:
                found.add(each.pid)
        return found - {guest}


owner: ContextVar[Programs | None] = ContextVar("owner", default=None)


def _current_owner() -> Programs | None:
    """A plain thread has no context of the call that started it."""
    return owner.get(getattr(threading.current_thread(), "quiesce_owner", None))


def kill_all_of(guest_mark: str) -> None:
    """For the worker, once a guest's process group is dead."""
    programs = Programs(guest_mark)
    programs.has_started_one = True
    programs.kill()


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _running() -> Iterator[_Running]:
    return _listed_in_proc() if (_PROC / "self/stat").exists() else _listed_by_ps()


def _listed_in_proc() -> Iterator[_Running]:
    for name in filter(str.isdecimal, os.listdir(_PROC)):
        with suppress(OSError):  # it has ended, or is another user's
            after_name = (_PROC / name / "stat").read_bytes().rpartition(b")")[2]
            yield _Running(int(name), int(after_name.split()[1]), (_PROC / name / "environ").read_bytes())


def _listed_by_ps() -> Iterator[_Running]:
    """As on macOS."""
    command = ["/bin/ps", "-AEww", "-o", "pid=", "-o", "ppid=", "-o", "command="]
    listing = _owned_by(None, subprocess.run, command, capture_output=True).stdout
    for line in listing.splitlines():
        with suppress(ValueError):
            pid, parent, rest = line.split(None, 2)
            yield _Running(int(pid), int(parent), rest)


def _owned_by(programs: Programs | None, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    token = owner.set(programs)
    try:
        return function(*args, **keywords)
    finally:
        owner.reset(token)


def follow_programs() -> None:
    """Have the standard library's ways to start a process say whose it is."""
    _wrap(subprocess.Popen, "__init__", _open)
    _wrap(os, "system", _system)
    _wrap(BaseProcess, "start", _start)
    _wrap(threading.Thread, "start", _start_thread)
    _wrap(ThreadPoolExecutor, "submit", _submit_to_threads)
    _wrap(ProcessPoolExecutor, "__init__", _make_pool)
    _wrap(ProcessPoolExecutor, "submit", _submit_to_processes)


def _wrap(holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(holder, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        return wrapper(original, *args, **keywords)

    setattr(holder, name, wrapped)


def _open(original: Callable[..., None], process: Any, /, *args: Any, **keywords: Any) -> None:
    programs = _current_owner() or Programs(_GUEST)
    given = inspect.signature(original).bind(process, *args, **keywords)
    variables = given.arguments.get("env")
    given.arguments["env"] = {**(os.environ if variables is None else variables), VARIABLE: programs.mark}
    programs.has_started_one = True
    original(*given.args, **given.kwargs)
    programs.children.add(process.pid)


def _system(original: Callable[..., int], command: Any) -> int:
    """The original would not let a signal's handler run until the command had ended."""
    code = subprocess.Popen(command, shell=True, close_fds=False).wait()
    return -code if code < 0 else code << 8


def _start(original: Callable[..., None], process: Any) -> None:
    programs = _current_owner()
    original(process)
    if programs:
        programs.has_started_one = True
        programs.children.add(process.pid)


def _start_thread(original: Callable[..., None], thread: Any, /, *args: Any, **keywords: Any) -> None:
    thread.quiesce_owner = _current_owner()
    original(thread, *args, **keywords)


def _submit_to_threads(original: Callable[..., Any], pool: Any, job: Any, /, *args: Any, **keywords: Any) -> Any:
    return original(pool, _owned_by, _current_owner(), job, *args, **keywords)


def _make_pool(original: Callable[..., None], pool: Any, /, *args: Any, **keywords: Any) -> None:
    pool.quiesce_owner = _current_owner()
    original(pool, *args, **keywords)


def _submit_to_processes(original: Callable[..., Any], pool: Any, /, *args: Any, **keywords: Any) -> Any:
    """A pool starts its processes on demand. They belong to whatever made the pool, since other calls may use them."""
    return _owned_by(getattr(pool, "quiesce_owner", None), original, pool, *args, **keywords)
