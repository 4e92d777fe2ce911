"""Taking a scope's events out of the sinks' sessions, which hold those of every scope."""

import anyio

from quiesce import Kernel, admin
from quiesce.contracts.keys import Cleanup

from ._settings import SINK_PREFIX

_PATIENCE = 5.0  # for a cancelled turn to end. Past it, the erasure names the session as kept.


async def erase_from_sinks(kernel: Kernel, cleanup: Cleanup) -> None:
    """A sink that has left the config still has its session."""
    sessions = [name for name in await kernel.sessions(containing=SINK_PREFIX) if name.startswith(SINK_PREFIX)]
    for session in sessions:
        await _cancel_while_owned(kernel, session, cleanup)
    await cleanup.drop_events(lambda event: False, sessions)


async def _cancel_while_owned(kernel: Kernel, session: str, cleanup: Cleanup) -> None:
    """A turn that has begun cannot be removed, and would publish its event once the broker is back."""
    cancelled = None
    deadline = 0.0
    while True:
        turns = await admin.unfinished_turns(kernel, session, limit=1)
        if not (turns and cleanup.owns(turns[0].event)):
            return
        if turns[0].id != cancelled:
            cancelled = turns[0].id
            await kernel.cancel(session, cancelled)
            deadline = anyio.current_time() + _PATIENCE
        elif anyio.current_time() > deadline or not await admin.workers(kernel):
            return
        await anyio.sleep(0.01)
