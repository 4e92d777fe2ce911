"""The commands `quiesce sessions` and `quiesce erase`, and erasure for applications."""

from quiesce import Erased, Kernel
from quiesce.contracts.keys import PROGRAMS, PROGRAMS_CHANGED, scope_prefix

__all__ = ["erase"]


async def erase(kernel: Kernel, scope: str) -> Erased:
    """Remove all that the kernel and the plugins hold for a scope."""
    erased = await kernel.erase(scope, [scope_prefix(scope), f"{PROGRAMS}/{scope_prefix(scope)}"])
    if changes := await kernel.get(PROGRAMS_CHANGED, 0):
        await kernel.put(PROGRAMS_CHANGED, changes + 1)
    erased.kept_keys = [key for key in erased.kept_keys if key != PROGRAMS_CHANGED]
    return erased
