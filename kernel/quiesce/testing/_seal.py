"""Keeps simulated code from the network, from other programs and from the user's files.

It uses Python's audit events, so it does not see a C library that opens sockets or files of its own. The exception is
psycopg, which an application on PostgreSQL is sure to have.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

_WRITING = os.O_WRONLY | os.O_RDWR
# For each event: what it does, and which argument says to what.
_NETWORK_AND_PROGRAMS = {
    "socket.connect": ("connect to", 1),
    "socket.bind": ("listen on", 1),
    "socket.sendto": ("send to", 1),
    "socket.sendmsg": ("send to", 1),
    "socket.getaddrinfo": ("look up the host", 0),
    "socket.gethostbyname": ("look up the host", 0),
    "socket.gethostbyaddr": ("look up the host", 0),
    "subprocess.Popen": ("run", 0),
    "os.system": ("run", 0),
    "os.exec": ("run", 0),
    "os.posix_spawn": ("run", 0),
    "os.fork": ("start a process", None),
    "os.forkpty": ("start a process", None),
    "os.kill": ("signal the process", 0),
    "os.killpg": ("signal the processes of", 0),
    "psycopg.connect": ("connect to PostgreSQL", None),  # the address may hold a password
}
# For each event: which arguments are paths.
_FILES = {
    "open": (0,),
    "sqlite3.connect": (0,),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.truncate": (0,),
    "os.rename": (0, 1),
    "os.link": (0, 1),
    "os.symlink": (1,),
    "os.chmod": (0,),
    "os.chown": (0,),
    "os.utime": (0,),
    "os.setxattr": (0,),
    "os.removexattr": (0,),
    "shutil.rmtree": (0,),
}


class Sealed(PermissionError):
    """Simulated code has tried to reach outside."""


class _Seal(NamedTuple):
    writable: Sequence[Path]
    note: Callable[[str], None]
    bystanders: set[threading.Thread]  # that were there before


_seals: list[_Seal] = []
# anyio runs a plain `def` tool on any thread of the process's pool, and the tool may outlast the simulation.
_seal_of_code: ContextVar[_Seal | None] = ContextVar("_seal_of_code", default=None)


@contextmanager
def sealed(writable: Sequence[Path], note: Callable[[str], None]) -> Iterator[None]:
    """Refuse each try with `Sealed`, and tell `note` what it was. Files may be written only under `writable`."""
    _listen()
    bystanders = set(threading.enumerate()) - {threading.current_thread()}
    _seals.append(_Seal([folder.resolve() for folder in writable], note, bystanders))
    token = _seal_of_code.set(_seals[-1])
    try:
        yield
    finally:
        _seal_of_code.reset(token)
        _seals.pop()


@cache
def _listen() -> None:
    with suppress(ImportError):
        _audit_psycopg()
    sys.addaudithook(_audit)  # a hook cannot be removed


def _audit_psycopg() -> None:
    """libpq opens its own sockets. Every connection, pooled or not, first asks one of these for its addresses."""
    for module, name in (("connection", "conninfo_attempts"), ("connection_async", "conninfo_attempts_async")):
        imported = import_module(f"psycopg.{module}")
        setattr(imported, name, partial(_audit_and_call, "psycopg.connect", getattr(imported, name)))


def _audit_and_call(event: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    _audit(event, ())
    return function(*args, **options)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _FILES and event not in _NETWORK_AND_PROGRAMS:
        return
    seal = _seal_of_this_thread()
    tried = seal and _what_is_tried(seal, event, arguments)
    if not seal or not tried:
        return
    if not _is_importing(sys._getframe()):  # noqa: SLF001
        seal.note(tried)
    raise Sealed(f"a simulation may not {tried}")


def _seal_of_this_thread() -> _Seal | None:
    for seal in _seals[-1:]:
        if threading.current_thread() not in seal.bystanders:
            return seal
    return _seal_of_code.get()


def _what_is_tried(seal: _Seal, event: str, arguments: tuple[Any, ...]) -> str | None:
    if event == "socket.sendmsg" and arguments[1] is None:  # asyncio writes so to a pair of sockets
        return None
    if event == "os.kill" and arguments[1] == 0:  # it only asks whether the process lives
        return None
    if event in _NETWORK_AND_PROGRAMS:
        verb, at = _NETWORK_AND_PROGRAMS[event]
        if at is None:
            return verb
        return f"{verb} {arguments[at]!r}"
    if event == "open" and not arguments[2] & _WRITING:
        return None
    if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):  # inside an `rmtree` that has passed
        return None
    for at in _FILES[event]:
        if not isinstance(arguments[at], int) and not _may_write(seal, os.fsdecode(arguments[at])):
            return f"write to {os.fsdecode(arguments[at])!r}"
    return None


def _may_write(seal: _Seal, name: str) -> bool:
    if name in (os.devnull, ":memory:") or "__pycache__" in name:
        return True
    path = Path(name).resolve()
    return any(path.is_relative_to(folder) for folder in seal.writable)


def _is_importing(frame: FrameType | None) -> bool:
    """Libraries probe the machine as they are imported, and do without what is refused."""
    while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


class _Unopened:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        tried = f"use the service {self._name}"
        seal = _seal_of_this_thread()
        if seal:
            seal.note(tried)
        raise Sealed(f"a simulation may not {tried}")


def unopened_service(contract: str) -> tuple[type, Callable[[], Any]]:
    """A type that passes for the contract, and a maker of a service whose use counts as reaching outside."""
    module, _, name = contract.rpartition(".")
    return type(name, (), {"__module__": module}), lambda: _Unopened(name)
