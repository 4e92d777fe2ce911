"""A cancel or a deletion, at any step, ends all that the turn started and makes its undo calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

import anyio

from quiesce import InvalidInput, QuiesceError, TurnRecord, admin

from .._application import action
from ._jobs import Job, Part

_TO_SPREAD = 0.5  # seconds in which a stop reaches every descendant
_TO_SPREAD_AFTER_A_FAULT = 30.0


class _Stop(NamedTuple):
    how: str
    time: float
    time_awake: float


@contextmanager
def unless_refused() -> Iterator[None]:
    """What is to be deleted may have gone already, or no worker may be up to make its undo calls."""
    try:
        yield
    except QuiesceError as error:
        if not isinstance(error, InvalidInput) and "no worker is running" not in str(error):
            raise


class Stopping(Part):
    """That no parent is left waiting needs no check of its own, since every turn of a story must end."""

    def __init__(self) -> None:
        self.deleted_sessions: set[str] = set()
        self._stopped: dict[str, _Stop] = {}  # by job
        self._deleted: list[Job] = []
        self._ended_in: dict[str, str] = {}  # sessions, by job

    async def _choose(self, chance: Random) -> tuple[admin.SessionStatus, Job] | None:
        if chance.random() < 0.4:  # by then turns have acted, and have children
            await anyio.sleep(chance.choice([0.2, 0.5, 1]))
        found = []
        for status in await self.story.unfinished():
            job = self.jobs.unfinished_job(status.name, status.turn or "")
            if job:
                found.append((status, job))
        if not found:
            return None
        weights = [1 + 5 * any(wait.kind.startswith("child") for wait in status.waits) for status, _ in found]
        return chance.choices(found, weights)[0]

    @action(3)
    async def cancel(self, chance: Random, target: str) -> None:
        chosen = await self._choose(chance)
        if chosen:
            status, _ = chosen
            await self.story.cancel(status.name, status.turn or "")

    @action(2.5)
    async def delete(self, chance: Random, target: str) -> None:
        chosen = await self._choose(chance)
        if chosen:
            status, job = chosen
            self.story.tell(f'session "{status.name}" is deleted')
            self.deleted_sessions.add(status.name)
            with unless_refused():
                await admin.delete_session(self.story.kernel, status.name)
                self.note_deleted(job)

    def note_deleted(self, job: Job) -> None:
        """For a job that had not ended when the deletion began. If it has committed since, its jobs may go on."""
        ending = self.jobs.endings.get(job.id)
        if ending is None or ending.status == "cancelled":
            self._deleted.append(job)
            self._note_stop(job, "deleted")

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        job = self.jobs.job_of(record.id, record.event)
        if job:
            self._ended_in[job.id] = session
        if job and record.status == "cancelled":
            self._note_stop(job, "cancelled")

    def _note_stop(self, job: Job, how: str) -> None:
        self._stopped.setdefault(job.id, _Stop(how, self.story.kernel.clock(), self.story.time_awake))

    def effect_started(self, session: str, turn: str, tool: str) -> None:
        job = self.jobs.unfinished_job(session, turn)
        for id, stop in self._stopped.items():
            if job and job.descends_from(id) and self._has_had_time(stop):
                self.story.fail("stopped", f'job {id} was {stop.how}, and {job} has since started "{tool}"')

    def _has_had_time(self, stop: _Stop) -> bool:
        if self.is_calm:
            return self.story.kernel.clock() > stop.time + _TO_SPREAD
        return self.story.time_awake > stop.time_awake + _TO_SPREAD_AFTER_A_FAULT

    async def check(self) -> None:
        if not self.story.finished:
            return
        deleted = {job.id for job in self._deleted}
        for label, job in self.jobs.to_undo.items():
            if job.id in deleted and self.jobs.lacks_its_undo(label, job):
                self.story.fail("undone after a deletion", f"{job} was deleted, and {label} was not undone")
        for id, session in self._ended_in.items():
            if any(id.startswith(f"{each}.") for each in deleted) and await self.story.kernel.history(session):
                self.story.fail("deleted", f'session "{session}", of job {id}, has outlasted the deletion of its root')
