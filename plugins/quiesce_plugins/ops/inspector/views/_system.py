"""The workers, and whether the deployment can be reached at all."""

from typing import Any

import anyio

from quiesce import LedgerError, admin
from quiesce.contracts.prefetch import Prefetcher

from .._routes import Nothing, route
from ..watching import Deployment

_PATIENCE = 2.5


class System:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel

    @route("GET", "/page/pulse", Nothing)
    async def pulse(self, _: Nothing) -> Any:
        with anyio.move_on_after(_PATIENCE) as waited:
            workers = await admin.workers(self._kernel)
            handlers = await admin.handlers(self._kernel, running=True)
        if waited.cancelled_caught:
            raise LedgerError(f"no reply came within {_PATIENCE:g} s")
        found: dict[str, Any] = {"workers": len(workers), "handlers": handlers}
        with anyio.move_on_after(_PATIENCE):  # the first count of many may take longer
            found["approvals"] = len(await self._deployment.questions.get())
            found["dead"] = len(await self._deployment.dead.get())
        return found

    @route("GET", "/page/system", Nothing)
    async def system(self, _: Nothing) -> Any:
        prefetchers = self._kernel.mounts.services(Prefetcher).values()
        return {
            "plugins": self._kernel.plugins,
            "workers": await admin.workers(self._kernel),
            "prefetch": [rule for prefetcher in prefetchers for rule in await prefetcher.rules()],
        }
