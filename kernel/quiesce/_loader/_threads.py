"""Runs a plain `def` in a thread. Python cannot stop one, so those that outlive their calls are named and bounded."""

import threading
from collections.abc import Callable
from typing import Any

import anyio
import anyio.to_thread

from .._storage._runtime import logger
from .._storage._waking import awaited_threads
from .._values._errors import CallError

_MOST_OVERDUE = 16


class Threads:
    """Of one tool or handler."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: dict[object, threading.Thread] = {}  # by call
        self._overdue: set[object] = set()
        self._lock = threading.Lock()

    async def run(self, function: Callable[[], Any]) -> Any:
        if len(self._overdue) >= _MOST_OVERDUE:
            problem = f'"{self._name}" is not run while {len(self._overdue)} of its stopped calls still hold threads'
            raise CallError(problem, code="busy")
        try:
            async with awaited_threads():
                # With a limiter of its own it never waits here. A call queues before its effect is journalled.
                limiter = anyio.CapacityLimiter(1)
                return await anyio.to_thread.run_sync(self._call, function, abandon_on_cancel=True, limiter=limiter)
        finally:
            self._note_if_overdue(function)

    def _call(self, function: Callable[[], Any]) -> Any:
        thread = self._running[function] = threading.current_thread()
        idle_name = thread.name
        try:
            return function()
        finally:
            with self._lock:
                del self._running[function]
                self._overdue.discard(function)
                thread.name = idle_name

    def _note_if_overdue(self, function: Callable[[], Any]) -> None:
        with self._lock:
            thread = self._running.get(function)
            if thread is None:
                return
            thread.name = f"overdue {self._name}"
            self._overdue.add(function)
        message = '"%s" was stopped, but its thread runs on (%d of at most %d). An [isolated] plugin really stops.'
        logger.getChild("threads").warning(message, self._name, len(self._overdue), _MOST_OVERDUE)
