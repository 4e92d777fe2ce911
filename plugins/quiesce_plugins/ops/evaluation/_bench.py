"""A kernel on a scratch ledger, which runs one case at a time and is put back as it was after each."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import anyio
import msgspec

from quiesce import Committed, Config, Failed, InvalidInput, Kernel, Usage, admin, convert, suggest
from quiesce.contracts.agent import Answer
from quiesce.contracts.batches import BATCH, KEYS
from quiesce.contracts.control import Approvals
from quiesce.contracts.evaluation import Made, Run, Score, Scorer
from quiesce.contracts.messages import Message
from quiesce.contracts.names import agent_handler, agents_among, model_call
from quiesce.contracts.usage import COST, TOKENS
from quiesce.shared.transcripts import messages_of, performed

from ._cases import Case, Checks
from ._checks import failures, scored
from ._judge import JUDGE, Question
from ._report import Outcome
from ._stage import Scene, Stage
from ._tools import Tools


class Options(NamedTuple):
    agent: str = "default"
    allowed: Sequence[str] = ()
    judge: str | None = None
    timeout: float = 600.0
    copied: Mapping[str, Any] = {}


@asynccontextmanager
async def open_bench(config: Config, options: Options) -> AsyncIterator["Bench"]:
    stage = Stage()
    scratch = Config({**config.data, "url": "memory://"}, path=config.path)
    # A caller routes no event and fires no schedule, so nothing runs but the case.
    async with Kernel(scratch, plugins=[stage.plugin()], services={Approvals: stage}, role="caller") as kernel:
        for key, value in options.copied.items():
            await kernel.put(key, value)
        if options.copied:
            await anyio.sleep(1)  # plugins that mount what the ledger holds look twice a second
        yield Bench(kernel, stage, options, await kernel.scan())


class Bench:
    def __init__(self, kernel: Kernel, stage: Stage, options: Options, keys: dict[str, Any]) -> None:
        self._kernel = kernel
        self._stage = stage
        self._options = options
        self._keys = keys
        self._judge = options.judge or ("judge" if model_call("judge") in kernel.mounts.tools else "default")
        self._runs = 0
        self._earlier: set[str] = set()

    def tools(self, case: Case) -> Tools:
        return Tools(self._kernel.mounts, case.scope)

    def is_scripted(self, model: str) -> bool:
        tool = self._kernel.mounts.tools.get(model_call(model))
        return bool(tool and tool.meta.get("backend") == "scripted")

    def missing_agent(self, agent: str) -> str | None:
        known = agents_among(self._kernel.mounts.handlers)
        hint = suggest(agent, known) or f" Use one of: {', '.join(known)}."
        return None if agent in known else f'there is no agent "{agent}".{hint}'

    def problem_of(self, case: Case) -> str | None:
        """What the case needs, and the project lacks."""
        scorers = self._kernel.mounts.services(Scorer)
        for checks in (case, *case.steps):
            unknown = [name for name in checks.scorers if name not in scorers]
            if unknown:
                return f'no plugin provides the scorer "{unknown[0]}".{suggest(unknown[0], scorers)}'
            if checks.judge and model_call(self._judge) not in self._kernel.mounts.tools:
                return f'there is no model "{self._judge}" to judge it: add [models.judge], or give --judge'
        return self.missing_agent(case.agent) if case.agent else None

    async def run(self, case: Case) -> Outcome:
        self._runs += 1
        outcome = Outcome()
        tools = self.tools(case)
        began = time.perf_counter()
        scene = self._stage.scene = Scene(case, tools, self._options.allowed)
        runs: list[tuple[str, Checks, Run]] = []
        with anyio.move_on_after(self._options.timeout) as limit:
            try:
                runs = await self._converse(case, scene)
            except InvalidInput as error:
                outcome.error = str(error)
        if limit.cancelled_caught:
            outcome.error = f"it took longer than {self._options.timeout:g} s"
        outcome.seconds = round(time.perf_counter() - began, 3)
        outcome.calls, outcome.text = [*scene.calls.values()], runs[-1][2].text if runs else ""
        self._stage.scene = None
        outcome.charge(await self._close_sessions(), scene.cost)
        await self._restore_keys()
        for where, checks, run in runs:
            found = [*failures(checks, run, tools), *await scored(checks, run, self._kernel.mounts.services(Scorer))]
            found += await self._judged(checks.judge, run) if checks.judge else []
            outcome.failures += [where + failure for failure in found]
        judging = await self._close_sessions()
        outcome.judge_tokens = int(sum(call.amounts.get(name, 0) for call in judging for name in TOKENS))
        outcome.judge_cost = sum(call.amounts.get(COST, 0) for call in judging)
        outcome.passed = not outcome.failures and outcome.error is None
        return outcome

    async def _converse(self, case: Case, scene: Scene) -> list[tuple[str, Checks, Run]]:
        """Each turn's checks with what that turn did, and then the case's own with the whole conversation."""
        kernel = self._kernel
        session = f"case-{self._runs}"
        handler = agent_handler(case.agent or self._options.agent)
        runs = []
        messages = list[Message]()
        for key, value in case.given.items():
            await kernel.put(key, value)
        for number, step in enumerate(case.steps, 1):
            where = f"turn {number}: " if case.turns else ""
            before = len(scene.calls)
            ending = await kernel.run(
                handler, step.input, session=session, scope=case.scope, context=case.context, through_waits=True
            )
            if isinstance(ending, Failed):
                raise InvalidInput(where + await admin.whole_error(kernel, ending))
            if not isinstance(ending, Committed):
                raise InvalidInput(where + "it is still waiting")
            await self._background_work(session)
            said = messages_of((await kernel.history(session))[-1])
            _note_unusable_calls(scene, said, before)
            answer = convert(ending.result, Answer)
            messages = [*messages, *said]
            run = Run(messages, [*scene.calls.values()][before:], answer.text, answer.output, await kernel.scan())
            runs.append((where, step, run))
        return [*runs, ("", case, msgspec.structs.replace(run, calls=[*scene.calls.values()]))]

    async def _new_sessions(self) -> list[str]:
        return [name for name in await self._kernel.sessions() if name not in self._earlier]

    async def _background_work(self, own: str) -> None:
        """A job that the turn started is part of what the agent did."""
        while True:
            others = [
                await admin.session_status(self._kernel, name) for name in await self._new_sessions() if name != own
            ]
            if not any(_goes_on(each) and each.handler in self._kernel.mounts.handlers for each in others):
                return
            await anyio.sleep(0.02)

    async def _close_sessions(self) -> list[Usage]:
        """Stop whatever still runs or waits, and give what the sessions consumed."""
        usage: list[Usage] = []
        while sessions := await self._new_sessions():
            for name in sessions:
                with anyio.move_on_after(10), suppress(InvalidInput):
                    while await self._kernel.cancel(name):
                        await anyio.sleep(0.01)
                usage += [call for turn in await self._kernel.history(name) for call in turn.usage]
            self._earlier.update(sessions)
        return usage

    async def _restore_keys(self) -> None:
        now = await self._kernel.scan()
        for key in now.keys() - self._keys.keys():
            if not key.startswith(KEYS):  # a batch that a case has left behind must still be cancelled
                await self._kernel.delete(key)
        for key, value in self._keys.items():
            if key not in now or now[key] != value:
                await self._kernel.put(key, value)

    async def _judged(self, requirement: str, run: Run) -> list[str]:
        with anyio.move_on_after(self._options.timeout):
            try:
                question = Question(self._judge, requirement, run.messages)
                ending = await self._kernel.run(JUDGE, question, through_waits=True)
            except InvalidInput as error:
                return [f"the judge could not be asked: {error}"]
            if not isinstance(ending, Committed):
                return [f"the judge could not be asked: {getattr(ending, 'error', 'it is waiting')}"]
            score = convert(ending.result, Score)
            return [] if score.passed else ["the judge failed it" + (score.reason and f": {score.reason}")]
        return [f"the judge took longer than {self._options.timeout:g} s"]


def _goes_on(status: admin.SessionStatus) -> bool:
    return status.state == "busy" or any(wait.kind == BATCH for wait in status.waits)


def _note_unusable_calls(scene: Scene, messages: list[Message], before: int) -> None:
    """A call to no tool, or with arguments that do not fit, reaches no hook."""
    failed = [made.name for made in [*scene.calls.values()][before:] if made.failed]
    for call in (call for call in performed(messages) if call.failed):
        if call.name in failed:
            failed.remove(call.name)
        else:
            scene.calls[f"unusable {len(scene.calls)}"] = Made(call.name, call.arguments, False, call.text, True)
