"""The workers, and whether the deployment can be reached at all."""

from typing import Any

import anyio

from quiesce import LedgerError, admin
from quiesce.contracts.prefetch import Prefetcher

from .._access import Access
from .._routes import Nothing, route
from ..watching import Deployment

_PATIENCE = 2.5


class System:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel

    @route("GET", "/page/member", Nothing)
    async def member(self, _: Nothing, access: Access) -> Any:
        scopes = None if access.scopes is None else sorted(access.scopes)
        return {"name": access.member.name, "role": access.member.role, "scopes": scopes}

    @route("GET", "/page/pulse", Nothing)
    async def pulse(self, _: Nothing, access: Access) -> Any:
        with anyio.move_on_after(_PATIENCE) as waited:
            workers = await access.worker_count()
            handlers = await access.handlers(running=True)
        if waited.cancelled_caught:
            raise LedgerError(f"no reply came within {_PATIENCE:g} s")
        found: dict[str, Any] = {"workers": workers, "handlers": handlers}
        with anyio.move_on_after(_PATIENCE):  # the first count of many may take longer
            found["approvals"] = len(await access.questions())
            found["dead"] = len(await access.dead_letters())
        return found

    @route("GET", "/page/system", Nothing, needs_all_scopes=True)
    async def system(self, _: Nothing, access: Access) -> Any:
        prefetchers = self._kernel.mounts.services(Prefetcher).values()
        return {
            "plugins": self._kernel.plugins,
            "workers": await admin.workers(self._kernel),
            "prefetch": [rule for prefetcher in prefetchers for rule in await prefetcher.rules()],
        }
