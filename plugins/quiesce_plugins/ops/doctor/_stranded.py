"""Sessions whose next turn needs a handler that nobody has."""

from quiesce import Kernel, admin


async def stranded_sessions(kernel: Kernel) -> dict[str, list[str]]:
    """By the handler that they need."""
    known, stranded = set(await admin.handlers(kernel)), dict[str, list[str]]()
    for recorded in await admin.triggers(kernel):  # a worker that starts with these plugins will record any rename
        mounted = kernel.mounts.triggers.get(recorded.name)
        if mounted and mounted.handler.partition(".")[0] == recorded.handler.partition(".")[0]:
            known.add(recorded.handler)
    for name in await kernel.sessions():
        status = await admin.session_status(kernel, name)
        if status.turn and status.handler and status.handler not in known:
            stranded.setdefault(status.handler, []).append(name)
    return stranded
