"""An export and an import, at any step, change no outcome, order or delay.

The two ledgers are compared as an operator sees them. The other checks then hold the rest of the story to its outcome.
"""

from random import Random
from typing import Any

import msgspec

from quiesce import Kernel, admin

from .._application import action
from .._inside import order_of_service
from ._jobs import Part


class Moves(Part):
    @action(0.7)
    async def move(self, chance: Random, target: str) -> None:
        story = self.story
        async with story.workers_stopped():
            story.tell("the workers stop")
            for _ in range(chance.choice([0, 3])):  # as messages do arrive during a move
                await self.jobs.send(self.jobs.new_job(chance), priority=chance.choice([0, 5]))
            story.tell("the ledger is exported and imported, and workers start on the new one")
            export = await story.export()
            before = await _view(story.kernel)
            handlers = sorted({each.handler for inbox in story.audit.queued.values() for each in inbox.values()})
            order = await order_of_service(story.kernel, handlers)

            stores = story.new_store(), story.new_store()  # asking for the order uses a ledger up
            for open_store in stores:
                async with open_store() as driver, story.new_kernel(driver, "client") as kernel:
                    await admin.restore(kernel, export)
                    if open_store is stores[0]:
                        self._compare(before, await _view(kernel))
                        self._compare_orders(order, await order_of_service(kernel, handlers))
                        old_files = set(story.folder.iterdir())
            await story.use_store(stores[1])
        for file in old_files:
            file.unlink(missing_ok=True)

    def _compare(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                self.story.fail("moved", f"{name} was {before.get(name)!r:.300}, and is {after.get(name)!r:.300}")

    def _compare_orders(self, before: list[str], after: list[str]) -> None:
        """By priority. Among equals, the order follows which scope was served last, which is no part of a ledger."""
        for session in set(before) - set(after):
            if session in self.story.audit.queued and self._is_due(session):
                self.story.fail("moved", f'session "{session}" was due, and is not')
        due = [session for session in after if session in before and self._is_due(session)]
        was = [self._priority(session) for session in before if session in due]
        if was == sorted(was, reverse=True) and [self._priority(session) for session in due] != was:
            self.story.fail("moved in order", f"the sessions were to run in the order {before}, and now {due}")

    def _is_due(self, session: str) -> bool:
        """A wake can outlast what it was for."""
        inbox = self.story.audit.queued.get(session, {})
        return bool(inbox) and self.story.audit.removed.isdisjoint(inbox)

    def _priority(self, session: str) -> int:
        return max(delivery.priority for delivery in self.story.audit.queued[session].values())


async def _view(kernel: Kernel) -> dict[str, Any]:
    view: dict[str, Any] = {f'the key "{key}"': value for key, value in (await kernel.scan()).items()}
    view["the list of dead letters"] = await admin.dead_letters(kernel)
    for name in await kernel.sessions():
        turns = [msgspec.structs.replace(turn, position=0) for turn in await kernel.history(name)]
        view[f'the history of "{name}"'] = turns
        view[f'the inbox of "{name}"'] = await admin.unfinished_turns(kernel, name)
        view[f'what "{name}" waits for'] = (await admin.session_status(kernel, name)).waits
    return view
