"""What every generated application has: a handler that runs jobs, each a list of operations, and effects to undo."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from random import Random
from typing import Any, TypeVar

import anyio
import msgspec

from quiesce import CallError, Event, Handler, Permanent, Plugin, Tool, Trigger, Turn, TurnRecord, convert, lifespan

from .._application import Feature, action
from .._mishaps import Mishaps
from .._trouble import Crashes

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
RUN = "run"  # the handler
SCOPES = ("north", "south")
_ON_PURPOSE = "this job fails on purpose"
_DEEPEST = 2
_QUICK = ("count", "add", "put_rows")
_AFTERMATH = 30.0  # seconds after a fault, in which the leases and permits of a dead worker may still stand


class Job(msgspec.Struct, frozen=True):
    """A child's `id` begins with its parent's and a dot. `word` is a secret of the scope, for an erasure to remove."""

    id: str
    scope: str
    word: str
    session: str
    operations: list[tuple[str, int]]  # each with the seed of its details

    def descends_from(self, id: str) -> bool:
        return f"{self.id}.".startswith(f"{id}.")

    def __str__(self) -> str:
        return f"job {self.id} ({', '.join(name for name, _ in self.operations)})"


class Doing(msgspec.Struct):
    """One operation of a job, in one attempt. `chance` gives each attempt the same."""

    turn: Turn
    job: Job
    label: str
    chance: Random

    def service(self, contract: Callable[..., T]) -> T:
        return next(iter(self.turn.mounts.services(contract).values()))

    @property
    def args(self) -> dict[str, str]:
        return {"label": self.label, "word": self.job.word}


def operation(weight: float, *, starts_jobs: bool = False) -> Callable[[F], F]:
    """Mark `async def NAME(self, doing: Doing)` as something that a job can do. It may raise `CallError`."""

    def mark(function: F) -> F:
        vars(function)["operation"] = weight, starts_jobs
        return function

    return mark


class Part(Feature):
    needs: Sequence[str] = ()  # bundled plugins
    helpers: Sequence[Feature] = ()

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        """Add to the application's config."""

    def mounts(self, program: "Program") -> list[Any]:
        """Tools, handlers, triggers and hooks."""
        return []

    @cached_property
    def jobs(self) -> "Jobs":
        jobs = self.story.feature(Jobs)
        assert jobs
        return jobs

    @property
    def is_calm(self) -> bool:
        """No fault of late can have delayed anything."""
        crashes = self.story.feature(Crashes)
        return crashes is None or self.story.time_awake > crashes.last_struck + _AFTERMATH


class Program:
    """The application's plugin. `changes` are those that deploys have made to it."""

    def __init__(self, parts: Sequence[Part], changes: frozenset[str] = frozenset()) -> None:
        self.parts = parts
        self.changes = changes

    def name_of(self, name: str) -> str:
        return f"{name}_2" if f"rename {name}" in self.changes else name

    @lifespan
    def start(self, plugin: Plugin) -> None:
        for part in self.parts:
            for service in part.mounts(self):
                plugin.mount(service)


class Jobs(Part):
    def __init__(self) -> None:
        self.words = {scope: f"secret-{scope}-0-" for scope in SCOPES}
        self.submitted: list[Job] = []
        self.endings: dict[str, TurnRecord] = {}  # by job
        self.acted = Counter[str]()  # by label
        self.undone: set[str] = set()
        self.to_undo: dict[str, Job] = {}  # by label
        self.by_turn: dict[str, Job] = {}  # of the turns whose message is not the job itself
        self._traces: dict[str, str] = {}  # by job, for those that came with a `traceparent`
        self._made = 0

    @cached_property
    def _operations(self) -> dict[str, Any]:
        parts = [each for each in self.story.application.features if isinstance(each, Part)]
        found = [(name, part) for part in parts for name, member in vars(type(part)).items() if _is_operation(member)]
        return {name: getattr(part, name) for name, part in found}

    @cached_property
    def _tastes(self) -> dict[str, float]:
        """Each application does a few things often, so that those meet themselves and each other."""
        return {name: 0.3 + 5 * self.story.roll("taste", name) ** 3 for name in self._operations}

    # Making jobs

    def new_job(self, chance: Random, only: Sequence[str] = ()) -> Job:
        self._made += 1
        scope = chance.choice(SCOPES)
        session = f"{scope}-{chance.randrange(6)}"
        operations = [(name, chance.randrange(10**6)) for name in only] or self._draw(chance, depth=0)
        job = Job(f"j{self._made}", scope, self.words[scope], session, operations)
        self.submitted.append(job)
        return job

    def child_of(self, doing: Doing, number: int) -> Job:
        parent = doing.job
        operations = self._draw(doing.chance, depth=parent.id.count(".") + 1)
        return Job(f"{doing.label.replace('/', '.')}x{number}", parent.scope, parent.word, "", operations)

    def _draw(self, chance: Random, depth: int) -> list[tuple[str, int]]:
        weights = {}
        for name, function in self._operations.items():
            weight, starts_jobs = function.operation
            if depth < _DEEPEST or not starts_jobs:
                weights[name] = weight * self._tastes[name] / (1 + 2 * depth * starts_jobs)
        names = chance.choices(list(weights), list(weights.values()), k=chance.choice([1, 1, 2, 3]))
        return [(name, chance.randrange(10**6)) for name in names]

    async def send(self, job: Job, *, handler: str = RUN, priority: int = 0) -> None:
        urgency = f", with priority {priority}" if priority else ""
        self.story.tell(f'{job} is sent to "{handler}" in session "{job.session}"{urgency}')
        await self.story.kernel.send(
            handler, job, session=job.session, scope=job.scope, priority=priority, headers=self._traced(job)
        )

    def _traced(self, job: Job) -> dict[str, str]:
        """Every other job comes in a trace of its own."""
        number = int(job.id.removeprefix("j"))
        if number % 2:
            return {}
        self._traces[job.id] = f"{number:032x}"
        return {"traceparent": f"00-{self._traces[job.id]}-{number:016x}-01"}

    @action(12)
    async def submit(self, chance: Random, target: str) -> None:
        """Now and then several alike, so that they meet."""
        first = self.new_job(chance)
        names = [name for name, _ in first.operations]
        for job in [first, *(self.new_job(chance, names) for _ in range(chance.choice([0, 0, 1, 3])))]:
            if chance.random() < 0.6:
                await self.send(job, priority=chance.choice([0, 0, 0, 5]))
            else:
                self.story.tell(f'{job} arrives as an event, for session "{job.session}"')
                await self.story.kernel.emit("jobs.due", job, headers=self._traced(job))

    @action(1.5)
    async def crowd(self, chance: Random, target: str) -> None:
        """Many quick jobs at once, so that inboxes are long, slots are scarce and keys are fought over."""
        names = [name for name in _QUICK if name in self._operations]
        jobs = [self.new_job(chance, [chance.choice(names)]) for _ in range(chance.randint(20, 60))]
        self.story.tell(f"{len(jobs)} quick jobs are sent, {jobs[0].id} to {jobs[-1].id}")
        for job in jobs:
            await self.story.kernel.send(RUN, job, session=job.session, scope=job.scope)

    # Running them

    def mounts(self, program: Program) -> list[Any]:
        async def run(turn: Turn, event: Event) -> Any:
            job = event.data_as(Job)
            if "add a first step" in program.changes:
                await self.perform(turn, Job(f"{job.id}+", job.scope, job.word, "", [("idempotent", 0)]))
            return await self.perform(turn, job)

        return [
            Handler(RUN, run),
            Trigger("jobs", "jobs.due", RUN, "{data.session}", "{data.scope}"),
            Tool("act", self._act_once),
            Tool("act_again", self.act, effect="idempotent"),
            Tool(program.name_of("unact"), self._unact, effect="idempotent"),
        ]

    async def perform(self, turn: Turn, job: Job) -> list[Any]:
        """Returns what each operation did. An operation reports a wrong result as `{"wrong": [check, how]}`."""
        results = []
        for index, (name, seed) in enumerate(job.operations):
            try:
                results.append(await self._operations[name](Doing(turn, job, f"{job.id}/{index}", Random(seed))))
            except CallError as error:
                if error.code in ("not_found", "invalid"):
                    raise
                results.append(error.code)
        return results

    async def act(self, turn: Turn, args: Mapping[str, Any]) -> None:
        async def act() -> None:
            self.acted[args["label"]] += 1

        self.story.note(f'session "{turn.session}" acts for {args["label"]}')
        mishaps = self.story.feature(Mishaps)
        assert mishaps
        await mishaps.call("the service", act)

    async def _act_once(self, turn: Turn, args: Mapping[str, Any]) -> None:
        if self.acted[args["label"]]:
            self.story.fail("effects_once", f"{args['label']} has acted twice")
        await self.act(turn, args)

    async def _unact(self, turn: Turn, args: Mapping[str, Any]) -> None:
        self.story.note(f'session "{turn.session}" undoes {args["label"]}')
        self.undone.add(args["label"])

    @operation(3)
    async def once(self, doing: Doing) -> None:
        await doing.turn.call("act", doing.args)

    @operation(1)
    async def idempotent(self, doing: Doing) -> None:
        await doing.turn.call("act_again", doing.args)

    @operation(0.5)
    async def parallel(self, doing: Doing) -> None:
        calls = [doing.turn.call("act", {**doing.args, "label": f"{doing.label}/{n}"}) for n in range(2)]
        await asyncio.gather(*calls, return_exceptions=True)

    @operation(3)
    async def count(self, doing: Doing) -> None:
        key = f"counts/{doing.chance.randrange(3)}"
        doing.turn.state.put(key, await doing.turn.state.get(key, 0) + 1)

    @operation(1)
    async def add(self, doing: Doing) -> None:
        doing.turn.state.add(f"counts/{doing.chance.randrange(3)}")

    @operation(2)
    async def undoable(self, doing: Doing) -> None:
        self.to_undo[doing.label] = doing.job
        doing.turn.undo("unact" if "unact" in doing.turn.mounts.tools else "unact_2", doing.args)
        await doing.turn.call("act", doing.args)

    @operation(1.5)
    async def sleep(self, doing: Doing) -> Any:
        """And then act, which shows whether anything was left running."""
        seconds = doing.chance.choice([0.2, 2, 2, 600])
        began = doing.turn.now()
        await doing.turn.sleep(seconds)
        slept = doing.turn.now() - began
        await doing.turn.call("act", doing.args)
        if slept < seconds - 0.001:
            return {"wrong": ["on_time", f"a sleep of {seconds} s ended after {slept:.3f} s"]}
        return None

    @operation(0.3)
    async def time_out(self, doing: Doing) -> None:
        with suppress(TimeoutError):
            await doing.turn.wait("never", timeout=doing.chance.choice([0.2, 2]))

    @operation(0.3)
    async def dawdle(self, doing: Doing) -> None:
        await anyio.sleep(0.1)

    @operation(0.4)
    async def fail(self, doing: Doing) -> None:
        raise Permanent(_ON_PURPOSE)

    # Checking them

    def job_of(self, turn: str, event: Event) -> Job | None:
        if isinstance(event.data, dict) and "operations" in event.data:
            job: Job = convert(event.data, Job)
            return job
        return self.by_turn.get(turn)

    def unfinished_job(self, session: str, turn: str) -> Job | None:
        delivery = self.story.audit.queued.get(session, {}).get(turn)
        if delivery is None or delivery.undoes:
            return None
        return self.job_of(turn, delivery.event)

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        job = self.job_of(record.id, record.event)
        if job is None:
            return
        if job.id in self.endings:
            self.story.fail("exactly_once", f"{job} has ended twice")
        self.endings[job.id] = record
        trace = self._traces.get(job.id.partition(".")[0])
        if trace and trace not in record.event.headers.get("traceparent", ""):
            self.story.fail("traced", f"{job} has left the trace that its family began in")
        for result in record.result if isinstance(record.result, list) else ():
            if isinstance(result, dict) and "wrong" in result:
                self.story.fail(*result["wrong"])

    def excuses(self, session: str | None, error: str) -> bool:
        return _ON_PURPOSE in error

    def is_erased(self, job: Job) -> bool:
        return job.word != self.words[job.scope]

    async def check(self) -> None:
        if not self.story.finished:
            return
        counted = sum((await self.story.kernel.scan("counts")).values())
        committed = [self.job_of(turn.id, turn.event) for turn in self.endings.values() if turn.status == "committed"]
        due = sum(name in ("count", "add") for job in committed if job for name, _ in job.operations)
        if counted != due and not self.by_turn:  # an agent may go on without the job's writes
            self.story.fail("serializable", f"the jobs that committed counted {due} times, and the keys say {counted}")
        for label, job in self.to_undo.items():
            status = self.endings[job.id].status if job.id in self.endings else None
            if status == "committed" and label in self.undone:
                self.story.fail("undone", f"{job} committed, and {label} was undone")
            if status in ("failed", "cancelled") and self.lacks_its_undo(label, job):
                self.story.fail("undone", f"{job} ended as {status}, and {label} was not undone")

    def lacks_its_undo(self, label: str, job: Job) -> bool:
        return bool(self.acted[label]) and label not in self.undone and not self.is_erased(job)


def _is_operation(member: Any) -> bool:
    return callable(member) and hasattr(member, "operation")
