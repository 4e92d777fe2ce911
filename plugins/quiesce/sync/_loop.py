"""A client kernel on an event loop in a thread, which each process starts for itself when it first needs one."""

import atexit
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import Context
from importlib import import_module
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from quiesce import Config, Kernel, QuiesceError

_lock = threading.RLock()  # for the set, and for each thread's count of users. A fork holds it.
_threads: set["_KernelThread"] = set()
_inherited: list["_KernelThread"] = []  # a child must not even collect these: their sockets are its parent's too


def _start_thread(run: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that waits for its end.

    Under gevent a `Thread` is a greenlet. An event loop in one would make all the others look async, and Django would
    then refuse every query. So the thread comes from gevent's pool of real ones.
    """
    monkey = sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("threading")):
        thread = threading.Thread(target=run, name="quiesce", daemon=True)
        thread.start()
        return thread.join
    pool = import_module("gevent.threadpool").ThreadPool(1)
    ended = pool.spawn(run)

    def join() -> None:
        ended.wait()
        pool.kill()

    return join


class _KernelThread:
    """All that must be closed lives in the thread's own frames, which a forked child never unwinds."""

    def __init__(self, config: Config) -> None:
        self.kernel = Kernel(config, role="client")
        self.portal: Future[BlockingPortal] = Future()
        self.is_on_sqlite = config.url.startswith("sqlite:")
        self.users = 0
        self._join = _start_thread(self._run)

    def _run(self) -> None:
        try:
            Context().run(anyio.run, self._serve)
        except BaseException as error:
            if self.portal.done():
                raise
            self.portal.set_exception(error)

    async def _serve(self) -> None:
        async with self.kernel, BlockingPortal() as portal:
            self.portal.set_result(portal)
            await portal.sleep_until_stopped()

    def stop(self) -> None:
        """Calls that other threads are making are cancelled."""
        with _lock:
            if self not in _threads:
                return
            _threads.remove(self)
        if not self.portal.exception():
            portal = self.portal.result()
            Context().run(portal.start_task_soon, portal.stop, True)
        self._join()


class Loop:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._thread: _KernelThread | None = None

    @contextmanager
    def in_use(self) -> Iterator[tuple[Kernel, BlockingPortal]]:
        with _lock:
            if self._thread is None or self._thread not in _threads:
                self._thread = self._start()
            thread = self._thread
            thread.users += 1
        try:
            if thread.portal.exception():  # the next call tries again
                thread.stop()
            yield thread.kernel, thread.portal.result()
        finally:
            with _lock:
                thread.users -= 1

    def call(self, function: Callable[[Kernel], Any]) -> Any:
        """Run a function on the loop, and await what it returns. Ctrl-C or a task's time limit cancels it."""

        async def run(kernel: Kernel) -> Any:
            result = function(kernel)
            if inspect.isawaitable(result):
                return await result
            return result

        with self.in_use() as (kernel, portal):
            # In a context of its own, since the caller may be a tool, and the kernel follows what a turn starts.
            future = Context().run(portal.start_task_soon, run, kernel)
            try:
                return future.result()
            finally:
                future.cancel()

    @contextmanager
    def enter(self, context: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        with self.in_use() as (_, portal):
            thread = self._thread
            entered = portal.wrap_async_context_manager(context)
            value = Context().run(entered.__enter__)
            try:
                yield value
            finally:
                if thread in _threads:  # or it has been stopped, or is a parent's
                    entered.__exit__(None, None, None)  # the caller's own exception means nothing on the loop

    def close(self) -> None:
        if self._thread:
            self._thread.stop()

    def _start(self) -> _KernelThread:
        if self._thread in _inherited and self._thread.is_on_sqlite:
            raise QuiesceError(
                "this process was forked while a thread used the client, and SQLite cannot be opened safely after that"
            )
        thread = _KernelThread(self._config)
        _threads.add(thread)
        weakref.finalize(self, _stop_soon, weakref.ref(thread)).atexit = False
        return thread


def _stop_soon(reference: "weakref.ref[_KernelThread]") -> None:
    """For a client that was dropped and not closed. The collector may be running in that very thread."""
    thread = reference()
    if thread and thread in _threads:
        threading.Thread(target=thread.stop, daemon=True).start()


def _before_fork() -> None:
    """SQLite's locks do not survive a fork while its file is open. Any other driver's sockets can just be left."""
    _lock.acquire()
    for thread in [*_threads]:
        if thread.is_on_sqlite and not thread.users:
            thread.stop()


def _after_fork_in_child() -> None:
    _inherited.extend(_threads)
    _threads.clear()
    _lock.release()


@atexit.register
def _stop_all() -> None:
    for thread in [*_threads]:
        thread.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)
