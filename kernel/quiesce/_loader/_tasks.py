"""A plugin's background tasks. One that fails is started again, and meanwhile its plugin is degraded."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from .._storage._runtime import logger
from .._storage._waking import Latch, Signal, task_owner
from .._values._errors import locate
from .._values._fault import own_fault

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_STEADY = 10.0  # a task that has run for this long since its last failure is taken to be well

Function = Callable[..., Awaitable[object]]


class Tasks:
    def __init__(self, plugin: str, published: Latch, redact: Callable[[str], Awaitable[str]]) -> None:
        self.owner: TaskGroup | None = None  # while it takes new ones
        self._plugin = plugin
        self._published = published
        self._redact = redact
        self._running: list[anyio.CancelScope] = []
        self._ended = Signal()
        self._troubles: dict[object, str] = {}  # by task, or by the name that the plugin gave

    @property
    def trouble(self) -> str | None:
        return "; ".join(dict.fromkeys(self._troubles.values())) or None

    async def report(self, part: str, trouble: str | None) -> None:
        if trouble is None:
            if self._troubles.pop(part, None):
                logger.info('plugin "%s": %s works again', self._plugin, part)
            return
        text = await self._redact(f"{part}: {trouble}")
        if self._troubles.get(part) != text:
            logger.warning('plugin "%s" is degraded: %s', self._plugin, text)
        self._troubles[part] = text

    def spawn(self, function: Function, *args: Any) -> None:
        if self.owner:
            task = anyio.CancelScope()
            self._running.append(task)
            self.owner.start_soon(self._run, task, function, args)

    async def stop(self) -> None:
        self.owner = None
        for task in self._running:
            task.cancel()
        while self._running:
            await self._ended.next.wait()

    async def _run(self, task: anyio.CancelScope, function: Function, args: Any) -> None:
        task_owner.set(None)  # even if a turn started it
        try:
            with task:
                await self._published.wait()
                await self._run_until_it_returns(task, function, args)
        finally:
            self._troubles.pop(task, None)
            self._running.remove(task)
            self._ended.fire()

    async def _run_until_it_returns(self, task: object, function: Function, args: Any) -> None:
        name = getattr(function, "__name__", "?")
        pause = _FIRST_PAUSE
        while True:
            error = await self._try(task, function, args)
            if error is None:
                return
            if task not in self._troubles:  # it had been well
                pause = _FIRST_PAUSE
            self._troubles[task] = await self._redact(f'the task "{name}" failed: {locate(error)}')
            logger.error('plugin "%s": %s. It starts again in %g s.', self._plugin, self._troubles[task], pause)
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _try(self, task: object, function: Function, args: Any) -> BaseException | None:
        steady = asyncio.get_running_loop().call_later(_STEADY, self._troubles.pop, task, None)
        try:
            await function(*args)
        except BaseException as raised:
            return own_fault(raised)
        finally:
            steady.cancel()
        return None
