"""How an agent's finished turn goes on from a step. It needs only the session's log, and runs in any role."""

from collections.abc import Collection, Mapping

import msgspec

from quiesce import InvalidInput, Kernel, LogEntry, TurnRecord, suggest
from quiesce.admin import ForkPlan, UnfinishedTurn, unfinished_turns
from quiesce.contracts.agent import Hosted
from quiesce.contracts.compaction import COMPACTION
from quiesce.contracts.forks import FORK_OPTION, FORKED, Fork, ForkPoint
from quiesce.contracts.messages import MESSAGE, Message, ToolResult
from quiesce.contracts.model import FAILOVER
from quiesce.contracts.names import agent_of, is_child_session
from quiesce.lowlevel import PastEffect
from quiesce.shared.conversation import logged_message
from quiesce.shared.past_effects import repeated_with
from quiesce.shared.steps import Step, StepCall, cannot_fork_hosted

from ._effects_made import Made, as_effect, calls_in, effects_of, find_turn


async def plan_fork(
    kernel: Kernel, session: str, record: TurnRecord, step: int, results: Mapping[str, str], repeat: Collection[str]
) -> ForkPlan:
    where = f'turn {record.number} of "{session}"'
    if any(hosted.name == agent_of(record.handler) for hosted in kernel.mounts.services(Hosted).values()):
        raise InvalidInput(cannot_fork_hosted(record.handler))
    if is_child_session(session):
        raise InvalidInput(f"{where} is a child's, which its parent's permissions bound: fork the parent's turn")
    made = Made(await _as_it_ran(kernel, session, record, where))
    if step > len(made.steps):
        raise InvalidInput(f"{where} has no step {step}: it asked its model {len(made.steps)} times")
    before = calls_in(made.steps[: step - 1])
    own = await made.effects_from(kernel, len(before))
    effects = _marked([*own, *await _in_later_turns(kernel, session, record)], repeat)
    _check_it_stands(made, step, effects, where)
    corrections = _corrections(made.steps[: step - 1], results)
    point = ForkPoint(
        session,
        record.number,
        step,
        effects,
        earlier=[index for index in range(len(before)) if made.is_effect(index)],
        inside=[(place, effect) for place, effect in await made.inside(kernel) if place < len(before)],
        corrected=[each.call.id for each, _ in corrections],
    )
    log = _corrected(record.log[: made.steps[step - 1].start], corrections)
    retells = any(each.id == record.id for each in await kernel.history(session, before=record.position))
    fork = Fork(point, log, made.steps[0].asked, record.id if retells else "")
    return ForkPlan(effects, {FORK_OPTION: fork})


async def _as_it_ran(kernel: Kernel, session: str, record: TurnRecord, where: str) -> TurnRecord:
    last = await find_turn(kernel, record.copied_from or session, record.id)
    if last and last.number != record.number:
        retry = f'turn {last.number} of "{record.copied_from or session}"'
        raise InvalidInput(f"{where} was retried as {retry}, which holds all that it did: fork that one")
    return last or record


async def _in_later_turns(kernel: Kernel, session: str, forked: TurnRecord) -> list[PastEffect]:
    """The refund that the turn forgot may have been made in the next one."""
    unfinished = await unfinished_turns(kernel, session, limit=1)  # first, so that one which ends now is not missed
    ended = {record.id: record for record in await kernel.history(session, after=forked.position)}
    for home in {record.copied_from for record in ended.values() if record.copied_from}:
        ended |= {record.id: record for record in await kernel.history(home) if record.id in ended}
    turns: list[TurnRecord | UnfinishedTurn] = [*ended.values(), *(each for each in unfinished if each.id not in ended)]
    effects = []
    for turn in turns:
        if turn.id != forked.id:
            effects += await effects_of(kernel, session, turn)
    return [msgspec.structs.replace(effect, is_later=True) for effect in effects]


def _marked(effects: list[PastEffect], repeat: Collection[str]) -> list[PastEffect]:
    names = sorted({effect.name for effect in effects})
    for name in repeat:
        if name not in names:
            hint = suggest(name, names) or (f" It made: {', '.join(names)}." if names else "")
            raise InvalidInput(f'from that step on, the session made no effect "{name}" to repeat.{hint}')
    repeated = repeated_with(repeat, effects)
    return [msgspec.structs.replace(effect, repeated=effect.name in repeated) for effect in effects]


def _check_it_stands(made: Made, step: int, effects: list[PastEffect], where: str) -> None:
    """A turn that did not commit has lost what it staged, and may have been undone. Its log says all was done."""
    was_undone = made.was_undone
    numbers = [number for number, each in enumerate(made.steps[: step - 1], 1) for _ in each.calls]
    for index, number in enumerate(numbers):
        name = as_effect(made.calls[index]).name
        advice = f"Go on from step {number}, or an earlier one."
        if made.has_lost_its_writes(index):
            raise InvalidInput(f'{where} did not commit, so what "{name}" staged in step {number} is gone. {advice}')
        if was_undone and made.is_effect(index):
            raise InvalidInput(f'{where} has been undone, so "{name}" of step {number} may no longer stand. {advice}')
    doubtful = sorted({effect.name for effect in effects if not (effect.repeated or effect.is_later)})
    if was_undone and doubtful:
        flags = " ".join(f"--repeat {name}" for name in doubtful)
        raise InvalidInput(f"{where} has been undone, so its effects may no longer stand. To make them again: {flags}")


def _corrections(steps: list[Step], results: Mapping[str, str]) -> list[tuple[StepCall, str]]:
    """A model may use one id in several steps, so a call can also be named as ID@STEP."""
    calls = {f"{each.call.id}@{number}": each for number, step in enumerate(steps, 1) for each in step.calls}
    found = []
    for name, text in results.items():
        fitting = [exact for exact, each in calls.items() if name in (exact, each.call.id)]
        fitting = fitting or [exact for exact, each in calls.items() if as_effect(each).name == name]
        if len(fitting) != 1:
            listed = ", ".join(f"{exact} ({as_effect(calls[exact]).name})" for exact in fitting or calls) or "none"
            problem = "several calls" if fitting else "no call"
            raise InvalidInput(f'"{name}" names {problem} before step {len(steps) + 1}. Give one of these: {listed}')
        found.append((calls[fitting[0]], text))
    return found


def _corrected(log: list[LogEntry], corrections: list[tuple[StepCall, str]]) -> list[LogEntry]:
    """A later summary would still tell of the old result, so it goes. The new turn makes another if it needs one."""
    log = [*log]
    for each, text in corrections:
        message = logged_message(log[each.at])
        assert message
        content = [*message.content]
        content[each.block] = ToolResult(each.result.call_id, text)
        log[each.at] = LogEntry(MESSAGE, Message(message.role, content))
    first = min((each.at for each, _ in corrections), default=len(log))
    return [
        entry
        for at, entry in enumerate(log)
        if entry.kind not in (FORKED, FAILOVER) and not (entry.kind == COMPACTION and at > first)
    ]
