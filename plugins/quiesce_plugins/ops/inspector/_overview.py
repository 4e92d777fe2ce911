"""What the deployment is doing, and what holds it back."""

from collections import Counter
from typing import Any

import msgspec

from quiesce import Kernel, admin
from quiesce.admin import Census, SessionStatus, SessionWait

from ._access import Access
from ._causes import by_cause, summary
from .watching import ChartQuery, Deployment

_SLOW = 30.0  # seconds after its event, for a turn that waits for nothing
_EACH = 5  # sessions for each kind of wait, and causes of failure
_UNROUTED = 1000  # the newest, among which a scope's own are counted
_MOVING = ("time", "child", "children")  # these end by themselves, or else another session is stuck


async def overview(deployment: Deployment, query: ChartQuery, access: Access) -> dict[str, Any]:
    census = await deployment.census.get()
    catalogue = deployment.catalogue
    await catalogue.keep_up()
    dead = await access.dead_letters()
    if not access.sees_all:
        census = await _census_within(deployment, access, census, len(dead))
    served = set(await admin.handlers(deployment.kernel, running=True))
    kinds = ["busy", *(kind for kind in census.waits if kind not in _MOVING)]
    oldest = await catalogue.read({name for kind in kinds for name in catalogue.oldest(kind, _EACH, access.scopes)})
    oldest = [await access.own_part(status) for status in oldest if access.sees(status.scope)]
    stuck = [await _why(deployment.kernel, status, served) for status in oldest if status.turn]
    causes = list(by_cause(dead).items())
    return msgspec.structs.asdict(census) | {
        "workers": await access.worker_count(),
        "sessions": catalogue.count(access.scopes),
        "whole": catalogue.is_whole,
        "stuck": sorted((each for each in stuck if each.waits), key=lambda status: status.time or 0),
        "failures": [summary(*group, letters) for group, letters in causes[:_EACH]],
        "chart": deployment.activity.chart(query, access.scopes),
    }


async def _census_within(deployment: Deployment, access: Access, whole: Census, dead_letters: int) -> Census:
    """The same counts, of the member's scopes alone."""
    kernel = deployment.kernel
    catalogue = deployment.catalogue
    names = {name for state in ("busy", "waiting") for name in catalogue.oldest(state, None, access.scopes)}
    unfinished = [status for status in await catalogue.read(names) if status.turn and access.sees(status.scope)]
    busy = [status for status in unfinished if not status.waits]
    found = Census(whole.time, whole.workers, busy=len(busy), dead_letters=dead_letters)
    found.waits = dict(Counter(kind for status in unfinished for kind in {wait.kind for wait in status.waits}))
    found.oldest_turn = min((status.time for status in unfinished if status.time), default=None)
    found.oldest_busy = min((status.time for status in busy if status.time), default=None)
    for status in unfinished:
        found.backlog += len(await admin.unfinished_turns(kernel, status.name))
    if whole.unrouted:
        triggers = await admin.triggers(kernel)
        newest = await admin.events(kernel, limit=min(whole.unrouted, _UNROUTED))
        found.unrouted = sum(not each.routed and access.sees_event(each.event, triggers) for each in newest)
    return found


async def _why(kernel: Kernel, status: SessionStatus, served: set[str]) -> SessionStatus:
    """With the waits that still hold it back. Its last record does not know that it has been woken since."""
    waits = status.waits
    if any([wait.key and await kernel.get(wait.key, type=msgspec.Raw) is not None for wait in waits]):
        waits = []
    if not waits and status.handler not in served:
        waits = [SessionWait("handler", status.handler or "", None, status.time)]
    elif not status.waits and kernel.clock() - (status.time or 0) > _SLOW:
        waits = [SessionWait("slow", "", None, status.time)]
    return msgspec.structs.replace(status, waits=waits, event=None)
