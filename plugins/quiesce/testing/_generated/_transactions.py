"""An app emits and sends in transactions of its own, as on PostgreSQL. They stay open, and end in any order."""

import itertools
from random import Random
from typing import Any, cast

import msgspec

from quiesce.drivers import Batch, Driver

from .._application import action
from .._inside import commit_as_an_app, deliveries_in
from ._jobs import RUN, Job, Part


class _Transaction:
    def __init__(self, name: str, *, emits: bool) -> None:
        self.name = name
        self.emits = emits  # or else it sends. A message may overtake an event, which has yet to be routed.
        self.jobs: list[Job] = []
        self.posted: dict[int, bytes] = {}


class _Database:
    """The half of the port `AppDatabase` that needs no SQL."""

    def __init__(self) -> None:
        self._order = itertools.count()

    async def post(self, connection: _Transaction, posted: bytes) -> None:
        connection.posted[next(self._order)] = posted


class AppTransactions(Part):
    def __init__(self) -> None:
        self._database = _Database()
        self._numbers = itertools.count(1)
        self._open: list[_Transaction] = []
        self._committed: dict[str, _Transaction] = {}  # by job
        self._posted: set[str] = set()  # jobs
        self._arrived: set[str] = set()  # in an inbox

    def extend(self, driver: Driver) -> Driver:
        return msgspec.structs.replace(driver, app_database=cast(Any, self._database))

    async def begin(self) -> None:
        self.story.commit_watchers.append(self._note_commit)

    @action(6)
    async def post(self, chance: Random, target: str) -> None:
        if not self._open or chance.random() < 0.4:
            self._open.append(_Transaction(f"transaction {next(self._numbers)}", emits=chance.random() < 0.5))
        transaction = chance.choice(self._open)
        for _ in range(chance.choice([1, 1, 2, 10])):
            job = self.jobs.new_job(chance, chance.choice([(), ("count",), ("count",)]))
            transaction.jobs.append(job)
            self._posted.add(job.id)
            self.story.tell(f'{job} is posted in {transaction.name}, for session "{job.session}"')
            id = chance.choice([None, job.id])
            await self._post(transaction, job, id)
            if id and chance.random() < 0.5:  # a repeat
                await self._post(transaction, job, id)
        if chance.random() < 0.4:
            await self._end(transaction, chance)

    async def _post(self, transaction: _Transaction, job: Job, id: str | None) -> None:
        kernel = self.story.kernel
        if transaction.emits:
            await kernel.emit("jobs.due", job, id=id, connection=transaction)
        else:
            await kernel.send(RUN, job, session=job.session, scope=job.scope, id=id, connection=transaction)

    @action(4)
    async def end_a_transaction(self, chance: Random, target: str) -> None:
        if self._open:
            await self._end(chance.choice(self._open), chance)

    async def _end(self, transaction: _Transaction, chance: Random) -> None:
        self._open.remove(transaction)
        # No erasure can reach into an open transaction, so the app must not commit what was erased meanwhile.
        if chance.random() < 0.2 or any(map(self.jobs.is_erased, transaction.jobs)):
            self.story.tell(f"{transaction.name} rolls back")
            return
        self.story.tell(f"{transaction.name} commits")
        self._committed.update((job.id, transaction) for job in transaction.jobs)
        await commit_as_an_app(self.story.kernel, transaction.posted, gives_notice=chance.random() < 0.7)

    def _note_commit(self, batch: Batch) -> None:
        for delivery in deliveries_in(batch):
            job = self.jobs.job_of(delivery.id, delivery.event)
            if job and job.id in self._posted and delivery.handler == RUN:
                self._note_arrival(job)

    def _note_arrival(self, job: Job) -> None:
        transaction = self._committed.get(job.id)
        if transaction is None:
            self.story.fail("posted", f"{job} has arrived, and its transaction has not committed")
            return
        if job.id in self._arrived:
            self.story.fail("posted", f"{job} has arrived twice")
        self._arrived.add(job.id)
        for later in transaction.jobs[transaction.jobs.index(job) + 1 :]:
            if later.session == job.session and later.id in self._arrived:
                self.story.fail("posted in order", f"{job} has arrived after {later}")

    async def check(self) -> None:
        if not self.story.finished:
            return
        for job in self.jobs.submitted:
            if job.id in self._committed and job.id not in self._arrived and not self.jobs.is_erased(job):
                self.story.fail("posted", f"{self._committed[job.id].name} committed, and {job} never arrived")
