"""A real kernel that stands for one process: it has a link to the store of its own, and can be killed."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
from anyio.abc import TaskStatus

from .. import Kernel
from ..drivers import Driver
from ._faults import FaultyLink

OpenDriver = Callable[[], AbstractAsyncContextManager[Driver]]


class Process:
    link: FaultyLink
    kernel: Kernel

    def __init__(self, open_driver: OpenDriver, make_kernel: Callable[[Driver], Kernel]) -> None:
        self.gone = anyio.Event()
        self._open_driver = open_driver
        self._make_kernel = make_kernel
        self._leave = anyio.Event()

    @property
    def is_up(self) -> bool:
        return not self.link.crashed and not self._leave.is_set()

    async def live(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        life = anyio.CancelScope()
        try:
            async with self._open_driver() as driver:
                self.link = FaultyLink(driver, life.cancel)
                self.kernel = self._make_kernel(self.link.driver)
                with life:
                    async with self.kernel:
                        task_status.started()
                        await self._leave.wait()
                        await self.kernel.drain(timeout=0)
        finally:
            self.gone.set()

    async def crash(self) -> None:
        self.link.crash()
        await self.gone.wait()

    async def stop(self) -> None:
        """Stop cleanly, with no time for its turns to end."""
        self.link.heal()
        self._leave.set()
        await self.gone.wait()
