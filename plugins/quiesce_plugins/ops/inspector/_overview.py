"""What the deployment is doing, and what holds it back."""

from typing import Any

import msgspec

from quiesce import Kernel, admin
from quiesce.admin import SessionStatus, SessionWait

from ._causes import by_cause, summary
from .watching import ChartQuery, Deployment

_SLOW = 30.0  # seconds after its event, for a turn that waits for nothing
_EACH = 5  # sessions for each kind of wait, and causes of failure
_MOVING = ("time", "child", "children")  # these end by themselves, or else another session is stuck


async def overview(deployment: Deployment, query: ChartQuery) -> dict[str, Any]:
    census = await deployment.census.get()
    catalogue = deployment.catalogue
    await catalogue.keep_up()
    workers = await admin.workers(deployment.kernel)
    served = set(await admin.handlers(deployment.kernel, running=True))
    kinds = ["busy", *(kind for kind in census.waits if kind not in _MOVING)]
    oldest = await catalogue.read({name for kind in kinds for name in catalogue.oldest(kind, _EACH)})
    stuck = [await _why(deployment.kernel, status, served) for status in oldest if status.turn]
    causes = list(by_cause(await deployment.dead.get()).items())
    return msgspec.structs.asdict(census) | {
        "workers": len(workers),
        "sessions": len(catalogue),
        "whole": catalogue.is_whole,
        "stuck": sorted((each for each in stuck if each.waits), key=lambda status: status.time or 0),
        "failures": [summary(*group, letters) for group, letters in causes[:_EACH]],
        "chart": deployment.activity.chart(query),
    }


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
