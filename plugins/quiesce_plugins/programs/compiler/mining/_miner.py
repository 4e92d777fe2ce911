"""What recurs, the program for it, what that reproduces when it is replayed, and what it would have saved."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import anyio

from quiesce.contracts.compiler import Mined, Recurrence, Replay, Saving
from quiesce.contracts.programs import Programs
from quiesce.contracts.tools import Offer
from quiesce.shared.transcripts import BYTES_A_TOKEN, Transcript

from .._folder import Case
from .._replay import Differs, replay
from . import _code
from ._demonstrations import flow
from ._inference import infer
from ._plan import Fewer, Given, Plan
from ._runs import TIMES, Conversation, Run, Tools, recurring, runs_of, sequences

_PLANNED = 50  # of the sequences that would save most
_AT_ONCE = 4
_DECLARATION = 100  # bytes that a tool takes in a request, beside its name, its description and its parameters


class Routine:
    def __init__(self, tools: Tools, runs: list[Run], offers: Mapping[str, Offer] | None) -> None:
        self.id = id_of(tools)
        self.name = f"sequence_{self.id}"
        self.runs = runs
        self.plan = infer(tools, runs, offers)
        self.followed, differences = _follow(self.plan, runs)
        self.obstacle = self._obstacle(differences, offers or {})

    def _obstacle(self, differences: list[Differs], offers: Mapping[str, Offer]) -> str | None:
        """To read more than the model did is only waste. To do more is not."""
        loops = [step.tool for step in self.plan.steps if step.is_loop]
        acts = any(offer.alias in loops and offer.tool.effect != "none" for offer in offers.values())
        fewer = [each for each in differences if isinstance(each, Fewer)]
        unexplained = [each for each in differences if each not in fewer]
        explained = len(self.runs) - len(unexplained)
        if acts and fewer:
            blocking: Sequence[Differs] = fewer
        elif explained < TIMES or explained < len(unexplained):
            blocking = unexplained
        elif len(self.followed) < 2:
            blocking = differences
        else:
            return None
        reason, count = Counter(map(str, blocking)).most_common(1)[0]
        return f"in {count} of {len(self.runs)} turns, {reason}"

    def code(self, *, typed: bool = True) -> str:
        return _code.write(self.plan, self.name, [inputs for _, inputs in self.followed], typed=typed)

    def shareable_cases(self) -> list[Case]:
        make = {True: _code.case_of, False: _code.masked}
        return [make[run.conversation.scope is None](self.plan, run, inputs) for run, inputs in self.followed]


def id_of(tools: Tools) -> str:
    return hashlib.sha256(" ".join(tools).encode()).hexdigest()[:8]


def _follow(plan: Plan, runs: list[Run]) -> tuple[list[tuple[Run, dict[str, Any]]], list[Differs]]:
    followed = []
    differences = []
    for run in runs:
        try:
            inputs = plan.inputs(run)
            for at, step in enumerate(plan.steps):
                if not step.returned and plan.is_quoted(run, at):
                    raise Differs(f"the model went on to use the result of {step.tool}, which is not returned")
            followed.append((run, inputs))
        except Differs as difference:
            differences.append(difference)
    return followed, differences


def _bytes_saved(runs: Sequence[Run]) -> int:
    return sum(run.conversation.billed(reply) for run in runs for reply in run.needless_replies())


def describe(
    conversations: list[Conversation], offers: Mapping[str, Offer] | None
) -> list[tuple[Recurrence, Routine | None]]:
    """Those that would save most come first. Each has its routine, if that is fit to be a program."""
    seen = sequences(conversations)
    found = list[tuple[Recurrence, Routine | None]]()
    for rank, (tools, runs) in enumerate(sorted(recurring(seen).items(), key=lambda each: -_bytes_saved(each[1]))):
        routine = Routine(tools, runs, offers) if rank < _PLANNED else None
        obstacle = routine.obstacle or _is_a_choice(tools, seen) if routine else "others would save more"
        recurrence = Recurrence(
            id_of(tools),
            list(tools),
            flow([run.steps for run in runs], routine.plan if routine else None),
            len(runs),
            _bytes_saved(runs) // BYTES_A_TOKEN,
            model_calls=sum(len(run.needless_replies()) for run in runs),
            loops=_loops(routine.plan) if routine else [],
            program=routine.code() if routine and not obstacle else None,
            obstacle=obstacle,
        )
        found.append((recurrence, None if obstacle else routine))
    return found


def _loops(plan: Plan) -> list[str]:
    return [f"{step.tool} for each of {plan.looped(step)}" for step in plan.steps if step.is_loop]


def _is_a_choice(tools: Tools, seen: Mapping[Tools, list[Run]]) -> str | None:
    """If the model seldom goes on, it decides to by what it has read, and a program would act without looking."""
    for length in range(1, len(tools)):
        reached = len(seen[tools[:length]])
        went_on = len(seen[tools[: length + 1]])
        if 2 * went_on < reached:
            return f"the model chooses to go on to {tools[length]}: it did in only {went_on} of {reached} turns"
    return None


async def mine(
    programs: Programs, mined: Sequence[Transcript], tried: Sequence[Transcript], offers: Mapping[str, Offer] | None
) -> Mined:
    own = [Conversation(each, offers) for each in mined]
    others = own if tried is mined else [Conversation(each, offers) for each in tried]
    found = describe(own, offers)
    seen = sequences(others)
    routines = [routine for _, routine in found if routine]
    # Which programs pay is settled on the mined conversations, so that the others stay unseen.
    expected = _savings([(routine, [run for run, _ in routine.followed]) for routine in routines], own)
    paying = [routine for routine in routines if expected[routine.id].tokens > 0]
    replays = {routine.id: await _replay(programs, routine, runs_of(seen, routine.plan.tools)) for routine in routines}
    savings = _savings([(routine, replays[routine.id][0]) for routine in paying], others)
    results = {
        id: Replay(len(runs) + differences.total(), len(runs), dict(differences.most_common()), savings.get(id))
        for id, (runs, differences) in replays.items()
    }
    total = Saving(sum(each.model_calls for each in savings.values()), sum(each.tokens for each in savings.values()))
    return Mined([recurrence for recurrence, _ in found], results, total)


async def _replay(programs: Programs, routine: Routine, runs: list[Run]) -> tuple[list[Run], Counter[str]]:
    """The code itself runs, in the sandbox, and must make each recorded call and no other."""
    followed, found = _follow(routine.plan, runs)
    differences = Counter(map(str, found))
    reproduced = list[Run]()
    queue = iter(followed)
    code = routine.code()

    async def work() -> None:
        for run, inputs in queue:
            case = _code.case_of(routine.plan, run, inputs)
            try:
                await replay(programs, code, routine.name, case, [*routine.plan.tools], overlaps=False)
                reproduced.append(run)
            except Differs:
                differences["the program made other calls when it was replayed"] += 1

    async with anyio.create_task_group() as tasks:
        for _ in range(_AT_ONCE):
            tasks.start_soon(work)
    return reproduced, differences


def _savings(routines: list[tuple[Routine, list[Run]]], conversations: list[Conversation]) -> dict[str, Saving]:
    """No call counts for two programs, and each pays for its place in every request that is left."""
    claimed = set[int]()
    saved = {}
    requests = sum(len(each.replies) for each in conversations)
    for routine, runs in routines:
        own = [run for run in runs if not any(id(call) in claimed for calls in run.steps for call in calls)]
        claimed |= {id(call) for run in own for calls in run.steps for call in calls}
        calls = sum(len(run.needless_replies()) for run in own)
        plan = routine.plan
        parameters = {each.name for step in plan.steps for each in step.arguments.values() if isinstance(each, Given)}
        declaration = _DECLARATION + len(_code.summary(plan)) + sum(2 * len(name) + 20 for name in parameters)
        declaration += sum(len(step.listed) + 50 for step in plan.steps if step.listed)
        requests -= calls
        saved[routine.id] = Saving(calls, (_bytes_saved(own) - declaration * requests) // BYTES_A_TOKEN)
    return saved
