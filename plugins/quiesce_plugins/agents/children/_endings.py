"""Where a parent's keys are, and what a child's ending means to it."""

from typing import Any

from quiesce import CallError, Committed, Failed, Turn, convert
from quiesce.contracts.agent import Answer
from quiesce.contracts.context import PROGRAM_DEPTH
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.names import agent_of, child_session

ChildEnding = Committed | Failed


def keys_of(session: str, scope: str | None) -> str:
    """A parent that is cancelled or fails leaves some of these, so they go with its session."""
    return f"{scope_prefix(scope)}children/sessions/{segment(session)}"


def own_key(turn: Turn) -> str:
    return f"{keys_of(turn.session, turn.scope)}/{turn.idempotency_key}"


async def start(turn: Turn, handler: str, data: Any, key: str) -> str:
    return await turn.with_context(**{PROGRAM_DEPTH: 0}).send("message", data, handler=handler, reply_key=key)


async def ending_of(turn: Turn, child: str, key: str) -> ChildEnding:
    ending: ChildEnding = await turn.wait(key, type=ChildEnding, reason=("child", child_session(child)))
    turn.state.delete(key)
    return ending


def outcome_of(handler: str, ending: ChildEnding) -> Any:
    """The result, or a `CallError`."""
    if isinstance(ending, Failed):
        code = "cancelled" if ending.cancelled else None
        return CallError(f'the child "{handler}" failed: {ending.error}', code=code, retry=False)
    if not agent_of(handler):
        return ending.result
    if "stop" in ending.result and (answer := convert(ending.result, Answer)).shortfall:
        return CallError(f'the child "{handler}" gave no whole answer: {answer.as_failure()}', retry=False)
    return ending.result.get("output", ending.result["text"])
