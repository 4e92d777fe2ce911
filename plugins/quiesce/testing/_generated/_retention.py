"""Retention removes nothing that is live. Its ages are seconds here, so that it sweeps among the other steps."""

from random import Random
from typing import Any

from quiesce.drivers import Batch

from .._application import action
from .._inside import deletes_a_key, sessions_emptied_by
from ._conversations import Talk
from ._jobs import Part

_AGE = 10.0


class Retention(Part):
    needs = ("data-retention",)

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        kinds = chance.choice([["sessions", "dead_letters"], ["sessions"], ["children", "timers"], ["turns"]])
        config["retention"] = dict.fromkeys(kinds, _AGE)

    async def begin(self) -> None:
        self.story.commit_watchers.append(self._watch)

    def _watch(self, batch: Batch) -> None:
        for session in sessions_emptied_by(batch):
            if self.story.committer.startswith("worker"):
                self.story.note(f'retention removes session "{session}"')
                if session in self.story.audit.begun:
                    self.story.fail("retained", f'retention removed session "{session}" in the middle of a turn')

    @action(2)
    async def grow_old(self, chance: Random, target: str) -> None:
        """The next step comes in the middle of a sweep, or after it."""
        if not await self.story.rest():
            return
        await self.story.leap(_AGE + 1)
        for _ in range(chance.randint(1, 3)):
            is_sweeping = await self.story.until_commit(deletes_a_key, 0.05)
            talk = self.story.feature(Talk)
            if is_sweeping and talk:
                await talk.say(chance, "")
