"""How a guest stops a cancelled call that does not await: by an exception in its code, as Ctrl-C would."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio

from ._programs import Programs, owner

NUDGE = signal.SIGUSR1
_LOOK = 0.01


class Stopped(BaseException):
    """The call has been cancelled."""


class Call:
    def __init__(self, id: int) -> None:
        self.id = id
        self.threads: set[int] = set()
        self.lock = threading.RLock()  # a nudge may come while it is held
        self.programs = Programs()
        self._is_interrupted = False
        self.abandoned: list[Call] = []  # the executor's jobs that its code has stopped waiting for

    def interrupt_threads(self) -> None:
        """One that is inside a C function gets the exception as it comes out."""
        with self.lock:
            if not self._is_interrupted:
                self._is_interrupted = True
                for thread in self.threads:
                    _raise_in(thread, Stopped)

    def interrupt(self) -> None:
        """The threads come first, so that none takes the end of its program for a reason to go on."""
        for job in (self, *self.abandoned):
            job.interrupt_threads()
        self.programs.kill()

    async def until_threads_end(self) -> None:
        with anyio.CancelScope(shield=True):
            while self.threads:
                await anyio.sleep(_LOOK)

    async def stop(self) -> None:
        self.interrupt()
        for job in (self, *self.abandoned):
            await job.until_threads_end()
        self.programs.kill()  # any that a thread was just starting


in_flight: dict[int, Call] = {}
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def work_for(call: Call | None) -> None:
    """Say whose this task is, with the threads and the processes that it starts."""
    current_call.set(call)
    owner.set(call.programs if call else None)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error) if error else None)


def around_thread(name: str) -> AbstractContextManager[None]:
    return _as_thread_of(current_call.get() or Call(0))


@contextmanager
def _as_thread_of(call: Call) -> Iterator[None]:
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


class Executor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. A job that is still awaited, as by a task that outlives the call, is left to run."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        call = current_call.get() or Call(0)
        job = Call(call.id)

        def run() -> Any:
            with _as_thread_of(job):
                return function(*args, **keywords)

        def cancel() -> bool:
            if future.running():
                call.abandoned.append(job)
            return Future.cancel(future)

        future = super().submit(run)
        vars(future)["cancel"] = cancel
        return future


def stop_when_nudged() -> None:
    """A call that blocks the event loop keeps its cancel from being read. So its id also comes on a pipe of its own."""
    pipe = os.dup(sys.stdin.fileno())
    os.set_blocking(pipe, False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())

    def on_nudge(*_: object) -> None:
        cancelled: list[bytes] = []
        with suppress(BlockingIOError):
            cancelled = os.read(pipe, 1 << 16).split()
        for id in map(int, cancelled):
            if id in in_flight:
                in_flight[id].interrupt()
        call = current_call.get()
        if call and b"%d" % call.id in cancelled:
            raise Stopped

    signal.signal(NUDGE, on_nudge)
