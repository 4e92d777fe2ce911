"""Asking the model with a conversation that fits its context."""

from collections.abc import Mapping

import msgspec

from quiesce import CallError, Event, Turn
from quiesce.contracts.compaction import COMPACTION, Cause, Compactor
from quiesce.contracts.messages import Message
from quiesce.contracts.model import Reply, Request

from ._history import Histories

_OVERFLOWS = 4  # each halves the conversation


async def ask(turn: Turn, compactor: Compactor | None, request: Request, messages: list[Message], step: int) -> Reply:
    """One step's reply. `messages` is the turn's own list, which a compaction changes in place."""

    async def compacted(cause: Cause, key: str) -> bool:
        nonlocal request
        if compactor is None or not (compaction := await compactor.compact(turn, request, cause, key)):
            return False
        turn.log(COMPACTION, compaction)
        messages[:] = compaction.apply(messages)
        request = msgspec.structs.replace(request, messages=[*messages])
        return True

    # Keyed by step, so that a reply which led to an effect stands even if the prompt has changed since.
    key, overflows = f"step {step}", 0
    await compacted("budget", key)
    while True:
        try:
            return await turn.call(f"model:{turn.context['model']}", {"request": request}, key=key, type=Reply)
        except CallError as error:
            overflows += 1
            key = f"step {step}.{overflows}"
            if error.code != "context_overflow" or overflows > _OVERFLOWS or not await compacted("overflow", key):
                raise


async def compact_session(
    compactor: Compactor, histories: Histories, models: Mapping[str, str], turn: Turn, event: Event
) -> dict[str, int]:
    """The handler `compact`. It returns the number of messages before and after."""
    used = [models[record.handler] for record in await turn.history() if record.handler in models]
    before = after = await histories.load(turn)
    turn = turn.with_context(model=used[-1] if used else "default")
    if compaction := await compactor.compact(turn, Request(before), "asked", "asked"):
        turn.log(COMPACTION, compaction)
        after = compaction.apply(before)
    return {"before": len(before), "after": len(after)}
