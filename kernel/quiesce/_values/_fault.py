"""Telling a plugin's own failure from something that is meant to stop its task."""

import asyncio
import math

import anyio

from ._errors import QuiesceError


def own_fault(error: BaseException) -> BaseException:
    """The error to blame on the code that raised it. A real cancel, or an interrupt, is raised again."""
    if isinstance(error, (KeyboardInterrupt, GeneratorExit)):
        raise error
    if not isinstance(error, asyncio.CancelledError):
        return error
    task = asyncio.current_task()
    if (task and task.cancelling()) or anyio.current_effective_deadline() == -math.inf:
        raise error
    return QuiesceError("it let a CancelledError escape, though nothing had cancelled it")
