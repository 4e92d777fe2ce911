"""Whatever `deploy check` passes, finishes. A story fails on any turn that is stuck or a dead letter."""

from random import Random
from typing import Any

import anyio
import msgspec

from quiesce import Event, Handler, Turn, admin

from .._application import action
from ._jobs import Job, Part, Program

_CHANGES = ("rename errand", "rename unact", "add a first step")


class CheckedDeploys(Part):
    def mounts(self, program: Program) -> list[Any]:
        async def errand(turn: Turn, event: Event) -> Any:
            return await self.jobs.perform(turn, event.data_as(Job))

        return [Handler(program.name_of("errand"), errand)]

    @action(1.5)
    async def send_an_errand(self, chance: Random, target: str) -> None:
        [program] = self.story.application.plugins
        await self.jobs.send(self.jobs.new_job(chance), handler=program.name_of("errand"))

    @action(1)
    async def deploy(self, chance: Random, target: str) -> None:
        story = self.story
        [old] = story.application.plugins
        change = chance.choice(_CHANGES)
        if change in old.changes:
            return
        # A deploy is tested only by what is unfinished: a turn that has acted and waits, and one behind it.
        first = self.jobs.new_job(chance, chance.choice([(), ("undoable", "sleep")]))
        await self.jobs.send(first)
        if chance.random() < 0.5:
            other = self.jobs.new_job(chance)
            behind = msgspec.structs.replace(first, id=other.id, operations=other.operations)
            await self.jobs.send(behind, handler=old.name_of("errand"))
        await anyio.sleep(chance.choice([0, 0.1, 0.3]))
        async with story.workers_stopped():
            story.application.plugins = [Program(old.parts, old.changes | {change})]
            async with story.open_store() as driver, story.new_kernel(driver, "inspector") as kernel:
                verdicts = {each.verdict for each in await admin.rehearse(kernel)}
            if verdicts <= {"follows"}:
                story.tell(f'the workers stop. `deploy check` passes the change "{change}", and it is deployed')
                for status in await story.unfinished():  # their undo calls were registered by the old code
                    if self.jobs.unfinished_job(status.name, status.turn or "") and chance.random() < 0.5:
                        await story.cancel(status.name, status.turn or "")
            else:
                story.tell(f'the workers stop. `deploy check` refuses the change "{change}", and they start again')
                story.application.plugins = [old]
