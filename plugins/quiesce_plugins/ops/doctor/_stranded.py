"""Sessions whose next turn needs a handler that nobody has."""

from quiesce import Kernel, Trigger, admin


async def stranded_sessions(kernel: Kernel) -> dict[str, list[str]]:
    """By the handler that they need."""
    # While workers run, it is no help that the config has a plugin which they have unloaded.
    known = set(await admin.handlers(kernel, running=bool(await admin.workers(kernel))))
    stranded = dict[str, list[str]]()
    for recorded in await admin.triggers(kernel):  # a worker that starts with these plugins will record any rename
        mounted = kernel.mounts.triggers.get(recorded.name)
        if mounted and mounted.handler != recorded.handler and _plugin_of(mounted) == _plugin_of(recorded):
            known.add(recorded.handler)
    for status in await admin.find_sessions(kernel, states=("busy", "waiting")):
        if status.handler and status.handler not in known:
            stranded.setdefault(status.handler, []).append(status.name)
    return stranded


def _plugin_of(trigger: Trigger) -> str:
    return trigger.handler.partition(".")[0]
