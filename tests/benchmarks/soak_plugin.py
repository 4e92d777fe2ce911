"""The plugin that `soak.py` copies, and rewrites with each new version."""

from collections import Counter

import anyio

from quiesce import Event, Turn, handler, on, tool
from quiesce.contracts.control import Children, Timers

VERSION = 0


@tool(effect="once")
async def effect(turn: Turn, seen: Counter) -> str:
    """Do something that must happen once. It lasts long enough for a reload to meet it."""
    seen["effects"] += 1
    if seen["newest"] < VERSION:
        seen["newest"] = VERSION
        seen["versions"] += 1
    await anyio.sleep(0.1)
    turn.state.add("effects")
    return "done"


@on("soak.write", session="writer-{data.group}")
async def write(turn: Turn, event: Event) -> None:
    key = f"groups/{event.data['group']}"
    turn.state.put(key, await turn.state.get(key, default=0) + 1)
    await turn.call("effect")
    turn.emit("written", event.data)


@on("soak.wait", session="waiter-{data.number}")
async def wait(turn: Turn, event: Event) -> None:
    await turn.wait(key := f"answers/{event.data['number']}", timeout=3600)
    turn.state.delete(key)
    await turn.call("effect")


@on("soak.family", session="family-{data.number}")
async def family(turn: Turn, children: Children, timers: Timers) -> None:
    """Leaves children's and timers' sessions behind, for retention to remove."""
    await children.map(turn, "soaked.child", [1, 2], limit=1)
    await turn.call("effect")
    await timers.set(turn, "idle", "soak.idle", after=3600)


@handler
async def child() -> None: ...


@handler
async def stop_timer(turn: Turn, timers: Timers) -> None:
    await timers.cancel(turn, "idle")
