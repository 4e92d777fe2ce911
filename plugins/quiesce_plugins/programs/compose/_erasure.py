"""A scope's saved programs go with the scope."""

import secrets

from quiesce import Kernel, hookimpl
from quiesce.contracts.keys import PROGRAMS, PROGRAMS_CHANGED, Cleanup, scope_prefix


@hookimpl
async def erase_scope(scope: str, cleanup: Cleanup, kernel: Kernel) -> None:
    await cleanup.drop(f"{PROGRAMS}/{scope_prefix(scope)}")
    if await kernel.get(PROGRAMS_CHANGED):
        await cleanup.put(PROGRAMS_CHANGED, secrets.randbits(48) + 1)  # unlike any that a worker has seen
