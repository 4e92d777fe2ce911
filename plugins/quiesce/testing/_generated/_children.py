"""Children, maps and background jobs."""

from quiesce import CallError
from quiesce.contracts.control import Children

from ._jobs import RUN, Doing, Part, operation


class Families(Part):
    needs = ("children",)

    @operation(2, starts_jobs=True)
    async def child(self, doing: Doing) -> None:
        await doing.service(Children).run(doing.turn, RUN, self.jobs.child_of(doing, 0))

    @operation(1.5, starts_jobs=True)
    async def background(self, doing: Doing) -> None:
        await doing.service(Children).start(doing.turn, RUN, self.jobs.child_of(doing, 0))

    @operation(3, starts_jobs=True)
    async def map(self, doing: Doing) -> object:
        chance = doing.chance
        jobs = [self.jobs.child_of(doing, number) for number in range(chance.randint(2, 5))]
        limit = chance.choice([None, 1, 2])
        stop = chance.random() < 0.3
        outcomes = await doing.service(Children).map(doing.turn, RUN, jobs, limit=limit, stop=stop, partial=True)
        for job, outcome in zip(jobs, outcomes, strict=True):
            ending = self.jobs.endings.get(job.id)
            if not isinstance(outcome, CallError) and (ending is None or ending.result != outcome):
                return {"wrong": ["maps", f"a map gave {outcome!r} for {job}, which did not return that"]}
        return None
