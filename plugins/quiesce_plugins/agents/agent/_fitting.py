"""Asking the model with a conversation that fits its context."""

from collections.abc import Mapping

import msgspec

from quiesce import CallError, Event, Turn
from quiesce.contracts import outputs
from quiesce.contracts.compaction import COMPACTION, Compactor
from quiesce.contracts.context import MODEL
from quiesce.contracts.messages import Message, Thinking
from quiesce.contracts.model import Reply, Request
from quiesce.contracts.names import model_call

from ._history import Histories

_OVERFLOWS = 4  # each halves the conversation


async def ask(turn: Turn, compactor: Compactor | None, request: Request, messages: list[Message], step: int) -> Reply:
    """One step's reply. `messages` is the turn's own list, which a compaction changes in place."""
    # Keyed by step, so that a reply which led to an effect stands even if the prompt has changed since.
    key, overflows = f"step {step}", 0
    compaction = compactor and await compactor.compact(turn, request, "budget", key)
    while True:
        if compaction:
            turn.log(COMPACTION, compaction)
            messages[:] = compaction.apply(messages)
            request = msgspec.structs.replace(request, messages=[*messages])
        try:
            return await _reply(turn, request, key)
        except CallError as error:
            overflows += 1
            key = f"step {step}.{overflows}"
            if error.code != "context_overflow" or overflows > _OVERFLOWS or compactor is None:
                raise
            if not (compaction := await compactor.compact(turn, request, "overflow", key)):
                raise


async def _reply(turn: Turn, request: Request, key: str) -> Reply:
    shown = turn.shown
    reply = await turn.call(model_call(turn.context[MODEL]), {"request": request}, key=key, type=Reply)
    if turn.shown == shown:  # the journal answered, and followers have dropped what an earlier attempt showed
        if thinking := "".join(block.text for block in reply.message.content if isinstance(block, Thinking)):
            turn.output(outputs.THINKING, thinking)
        if text := reply.message.text:
            turn.output(outputs.TEXT, text)
    return reply


async def compact_session(
    compactor: Compactor, histories: Histories, models: Mapping[str, str], turn: Turn, event: Event
) -> dict[str, int]:
    """The handler `compact`. It returns the number of messages before and after."""
    before = after = await histories.load(turn)
    turn = turn.with_context(**{MODEL: await _last_model(turn, models)})
    if compaction := await compactor.compact(turn, Request(before), "asked", "asked"):
        turn.log(COMPACTION, compaction)
        after = compaction.apply(before)
    return {"before": len(before), "after": len(after)}


async def _last_model(turn: Turn, models: Mapping[str, str]) -> str:
    position = None
    while page := await turn.history(before=position, limit=16, reverse=True):
        for record in page:
            if record.handler in models:
                return models[record.handler]
        position = page[-1].position
    return "default"
