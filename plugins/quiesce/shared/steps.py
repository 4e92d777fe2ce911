"""An agent's finished turn as steps. Each is a reply of its model, with the calls that it asked for."""

from contextlib import suppress
from typing import NamedTuple

from quiesce import InvalidInput, TurnRecord, convert
from quiesce.admin import UnfinishedTurn
from quiesce.contracts.forks import FORKED, ForkPoint
from quiesce.contracts.messages import Message, ToolCall, ToolResult
from quiesce.contracts.names import agent_of

from .conversation import logged_message
from .prompts import read_prompt

__all__ = ["Step", "StepCall", "cannot_fork_hosted", "fork_point", "steps_of"]


class StepCall(NamedTuple):
    call: ToolCall
    result: ToolResult
    at: int  # the place in the log of the message that holds the result, and the result's in that
    block: int


class Step(NamedTuple):
    start: int  # the entries of the log before this one came before the model was asked
    asked: Message  # the last thing that it had been told
    reply: Message | None  # None if the turn ended before one came
    calls: list[StepCall]


def steps_of(record: TurnRecord | UnfinishedTurn) -> list[Step]:
    said = [(at, message) for at, entry in enumerate(record.log) if (message := logged_message(entry))]
    imported = _imported_replies(record)
    steps = []
    for index, (at, message) in enumerate(said):
        if message.role != "assistant":
            continue
        if imported or not index:
            imported = max(imported - 1, 0)
            continue
        steps.append(Step(at, said[index - 1][1], message, _with_results(message, said[index + 1 : index + 2])))
    if said and said[-1][1].role == "user":
        steps.append(Step(len(record.log), said[-1][1], None, []))
    return steps


def _imported_replies(record: TurnRecord | UnfinishedTurn) -> int:
    """A prompt may be a whole history."""
    if record.event.subject == "message":
        with suppress(InvalidInput):
            return sum(message.role == "assistant" for message in read_prompt(record.event.data))
    return 0


def _with_results(reply: Message, following: list[tuple[int, Message]]) -> list[StepCall]:
    """By place and not by id, since a model may give two calls the same one."""
    results = [
        (result, at, block)
        for at, message in following
        for block, result in enumerate(message.content)
        if isinstance(result, ToolResult)
    ]
    return [StepCall(call, *result) for call, result in zip(reply.calls, results, strict=False)]


def fork_point(record: TurnRecord) -> ForkPoint | None:
    """Where the turn left another, if it is a fork from a step."""
    for entry in record.log if agent_of(record.handler) else ():
        if entry.kind == FORKED:
            with suppress(InvalidInput):  # a tool's own entry of the same kind
                point: ForkPoint = convert(entry.data, ForkPoint)
                return point
    return None


def cannot_fork_hosted(handler: str) -> str:
    return (
        f'agent "{agent_of(handler)}" runs in another framework, which cannot start in the middle of a turn. '
        "Fork at the turn before, with no step, and send the message again."
    )
