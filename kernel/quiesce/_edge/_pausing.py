"""A call that works in rounds says when it is between two of them. There it may wait, and be entered again.

Its unfinished entry then has a result, which is its note.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import msgspec

from .._values._errors import Permanent
from .._values._records import Entry
from ._attempt import Attempt
from ._frame import Frame


@asynccontextmanager
async def pause(attempt: Attempt, frame: Frame, note: msgspec.Raw) -> AsyncIterator[None]:
    if not frame.tool_entered or frame.parent is None:
        raise Permanent("only a tool can pause")
    if frame.parent.in_once:
        raise Permanent('a tool cannot pause below a "once" tool, which cannot be entered again')
    started = attempt.journal.entries[frame.id] if frame.has_effect else Entry(frame.id, frame.name, frame.path)
    attempt.replay.forget_observed(frame)
    attempt.journal.put(msgspec.structs.replace(started, done=False, result=note))
    try:
        await attempt.flight.from_ledger(frame, attempt.save())
        frame.has_effect = False
        if frame.in_once:
            frame.in_once = False
            attempt.flight.effect_saved(frame)
        yield
    finally:
        # However the block is left, the tool may catch that and act. So the journal must say again that it is at work.
        if started.effect != "none" and not (attempt.flight.stop or frame.is_cancelled()):
            with anyio.CancelScope(shield=True):
                await attempt.start_effect(frame, started)
    await anyio.lowlevel.checkpoint_if_cancelled()
    await attempt.flight.admit(frame)
