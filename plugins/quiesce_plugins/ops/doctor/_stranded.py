"""Sessions whose next turn needs a handler that nobody has."""

from quiesce import Kernel, admin


async def stranded_sessions(kernel: Kernel) -> dict[str, list[str]]:
    """By the handler that they need."""
    known = set(await admin.handlers(kernel))
    stranded = dict[str, list[str]]()
    for recorded in await admin.triggers(kernel):  # a worker that starts with these plugins will record any rename
        mounted = kernel.mounts.triggers.get(recorded.name)
        if mounted and mounted.handler.partition(".")[0] == recorded.handler.partition(".")[0]:
            known.add(recorded.handler)
    for status in await admin.find_sessions(kernel, states=("busy", "waiting")):
        if status.handler and status.handler not in known:
            stranded.setdefault(status.handler, []).append(status.name)
    return stranded
