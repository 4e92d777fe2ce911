"""How a guest stops a cancelled call that does not await: by an exception in its code, as Ctrl-C would."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import anyio

NUDGE = signal.SIGUSR1
_LOOK = 0.01


class Stopped(BaseException):
    """The call has been cancelled."""


class Call:
    def __init__(self, id: int) -> None:
        self.id = id
        self.threads: set[int] = set()
        self.lock = threading.Lock()

    async def stop_threads(self) -> None:
        """Returns when they have ended. One that is inside a C function gets the exception as it comes out."""
        with self.lock:
            for thread in self.threads:
                _raise_in(thread, Stopped)
        with anyio.CancelScope(shield=True):
            while self.threads:
                await anyio.sleep(_LOOK)


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error) if error else None)


@contextmanager
def around_thread(name: str) -> Iterator[None]:
    call = current_call.get() or Call(0)
    thread = threading.get_ident()
    call.threads.add(thread)
    try:
        yield
    finally:
        try:
            with call.lock:
                call.threads.discard(thread)
                _raise_in(thread, None)
        finally:
            call.threads.discard(thread)


def stop_when_nudged() -> None:
    """A call that blocks the event loop keeps its cancel from being read. So its id also comes on a pipe of its own."""
    pipe = os.dup(sys.stdin.fileno())
    os.set_blocking(pipe, False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())

    def on_nudge(*_: object) -> None:
        cancelled: list[bytes] = []
        with suppress(BlockingIOError):
            cancelled = os.read(pipe, 1 << 16).split()
        call = current_call.get()
        if call and b"%d" % call.id in cancelled:
            raise Stopped

    signal.signal(NUDGE, on_nudge)
