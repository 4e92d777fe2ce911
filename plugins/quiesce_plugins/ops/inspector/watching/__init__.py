"""What the console keeps in memory, so that a page costs what it shows. None of it is stored."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from quiesce import Kernel, admin
from quiesce.chat import Desk
from quiesce.contracts.control import Approvals, Question, Questions

from ._activity import Activity, ChartQuery, Identity, events_in, target_of
from ._catalogue import Catalogue
from ._recent import Recent

__all__ = ["ChartQuery", "Deployment", "Identity", "events_in", "target_of", "watching"]


class Deployment:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.activity = Activity(kernel.clock)
        self.catalogue = Catalogue(kernel, self.activity)
        self.census = Recent(lambda: admin.census(kernel, observe=self.catalogue.note))
        self.dead = Recent(lambda: admin.dead_letters(kernel))
        self.questions = Recent(self._questions)

    @property
    def desk(self) -> Questions | None:
        can_answer = self.kernel.role == "client" or self.kernel.mounts.services(Approvals)
        return Desk(self.kernel) if can_answer else None

    async def _questions(self) -> list[Question]:
        return await self.desk.pending() if self.desk else []


@asynccontextmanager
async def watching(kernel: Kernel) -> AsyncIterator[Deployment]:
    deployment = Deployment(kernel)
    async with admin.watch_endings(kernel, deployment.catalogue.stir), anyio.create_task_group() as tasks:
        for part in (deployment.catalogue, deployment.census, deployment.dead, deployment.questions):
            tasks.start_soon(part.run)
        yield deployment
        tasks.cancel_scope.cancel()
