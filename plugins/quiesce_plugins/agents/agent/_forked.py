"""The start of a turn that goes on from a step of another: what came before is said again, and nothing of it runs."""

import msgspec

from quiesce import LogEntry, Turn, convert
from quiesce.contracts import outputs
from quiesce.contracts.context import PAST_EFFECTS
from quiesce.contracts.forks import FORK_OPTION, FORKED, Fork
from quiesce.contracts.messages import Message, ToolResult
from quiesce.shared.conversation import extend, logged_message

from ._history import messages_retold_by
from ._revising import log_rewind


def fork_of(turn: Turn) -> Fork | None:
    return convert(turn.options[FORK_OPTION], Fork) if FORK_OPTION in turn.options else None


async def go_back_to(fork: Fork, turn: Turn, messages: list[Message]) -> Turn:
    """Bring the log and the `messages` to where the original's were. Returns the turn to go on in."""
    if fork.retells:
        messages[:] = await messages_retold_by(turn, fork.retells)
        log_rewind(turn, messages)
    has_prompt = False
    for entry in fork.log:
        turn.log(entry.kind, entry.data)
        if has_prompt or entry.kind == outputs.HANDOFF:
            _show(turn, entry)
        has_prompt = has_prompt or logged_message(entry) == fork.prompt
    turn.log(FORKED, fork.point)
    extend(messages, fork.log, compactions=True, retracted=True)
    kept = [effect for effect in fork.point.effects if not effect.repeated]
    return turn.with_context(**{PAST_EFFECTS: msgspec.to_builtins(kept)})


def _show(turn: Turn, entry: LogEntry) -> None:
    """Whoever follows the turn sees all of it."""
    if entry.kind == outputs.HANDOFF:
        turn.output(outputs.HANDOFF, entry.data)
    message = logged_message(entry)
    if message is None:
        return
    if message.role == "assistant" and message.text:
        turn.output(outputs.TEXT, message.text)
    if message.role == "assistant" and not message.calls:
        turn.output(outputs.STEP, None)
    for call in message.calls:
        turn.output(outputs.TOOL_CALL, call)
    for block in message.content:
        if isinstance(block, ToolResult):
            turn.output(outputs.TOOL_RESULT, block)
