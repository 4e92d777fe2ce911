"""Retention removes nothing that is live. Its ages are seconds here, so that it sweeps among the other steps."""

from collections.abc import Iterator
from random import Random
from typing import Any

from quiesce import TurnRecord
from quiesce.drivers import Batch

from .._application import action
from .._inside import deletes_a_key, sessions_emptied_by
from ._conversations import Talk
from ._jobs import Job, Part

_AGE = 10.0
_KINDS = [["sessions", "dead_letters"], ["sessions"], ["children", "timers"], ["turns"], ["turns"]]


class Retention(Part):
    needs = ("data-retention",)

    def __init__(self) -> None:
        self._ended_in: dict[str, list[Job]] = {}  # by session

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        kinds = chance.choice(_KINDS)
        config["retention"] = dict.fromkeys(kinds, _AGE)

    async def begin(self) -> None:
        self.story.commit_watchers.append(self._watch)

    def _watch(self, batch: Batch) -> None:
        for session in sessions_emptied_by(batch):
            if self.story.committer.startswith("worker"):
                self.story.note(f'retention removes session "{session}"')
                if session in self.story.audit.begun:
                    self.story.fail("retained", f'retention removed session "{session}" in the middle of a turn')
                for job in self._unfinished_below(self._ended_in.pop(session, [])):
                    self.story.fail("retained", f'retention removed session "{session}", which leads to {job}')

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        job = self.jobs.job_of(record.id, record.event)
        if job and record.status == "committed":
            self._ended_in.setdefault(session, []).append(job)

    def _unfinished_below(self, ended: list[Job]) -> Iterator[Job]:
        """A cancel could no longer reach those. A deletion may have cut the way to them already."""
        audit = self.story.audit
        if audit.removed or not ended:
            return
        for session, inbox in audit.queued.items():
            for turn in inbox.keys() - audit.dead.keys():
                job = self.jobs.unfinished_job(session, turn)
                if job and any(job.id.startswith(f"{each.id}.") for each in ended):
                    yield job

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
