"""Says whether a worker is alive and ready, for a load balancer or an orchestrator, and serves its metrics."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import anyio
import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, QuiesceError, TurnRecord, hookimpl, lifespan, settings
from quiesce.shared.http import listening, serving

if TYPE_CHECKING:
    from ._metrics import Metrics

ROUTE = "GET /health"
LIVE_ROUTE = "GET /health/live"
READY_ROUTE = "GET /health/ready"
METRICS_ROUTE = "GET /metrics"
_PATIENCE = 3.0


@settings
class Settings(msgspec.Struct):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    host: str = "127.0.0.1"
    metrics: bool = True


@lifespan
async def listen(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> AsyncIterator[None]:
    if own.port is None or kernel.role != "worker":
        yield
        return
    async with AsyncExitStack() as stack:
        try:
            bound = stack.enter_context(listening(own.host, own.port, holder=(kernel, plugin.name)))
        except InvalidInput as error:
            raise config.error("plugin.health", str(error)) from None
        metrics = _start_metrics(plugin, kernel) if own.metrics else None
        await stack.enter_async_context(serving(partial(_answer, kernel, metrics), bound))
        yield


def _start_metrics(plugin: Plugin, kernel: Kernel) -> "Metrics":
    from ._metrics import Metrics

    metrics = Metrics(kernel)

    @hookimpl
    def after_edge(record: TurnRecord) -> None:
        metrics.count(record)

    plugin.mount(after_edge)
    plugin.spawn(metrics.keep_counting)
    return metrics


async def _answer(kernel: Kernel, metrics: "Metrics | None", scope: dict[str, Any], receive: Any, send: Any) -> None:
    from starlette.responses import JSONResponse, Response

    route = f"{scope['method']} {scope['path']}"
    if metrics and route == METRICS_ROUTE:
        return await Response(await metrics.page(), media_type=metrics.content_type)(scope, receive, send)
    status = 200
    answer: dict[str, Any] = {"status": "ok"}
    if route in (ROUTE, READY_ROUTE):
        answer["status"] = await _state(kernel)
        troubles = {each.name: each.error for each in kernel.plugins if each.state in ("degraded", "failed")}
        if answer["status"] != "ok":
            status = 503
        elif troubles:  # the rest of the worker serves, and a restart would not mend a broker
            answer = {"status": "degraded", "plugins": troubles}
    elif route != LIVE_ROUTE:
        status = 404
        answer["status"] = f"ask for {ROUTE}"
    await JSONResponse(answer, status)(scope, receive, send)


async def _state(kernel: Kernel) -> str:
    if kernel.worker_id is None:
        return "starting or draining"
    with suppress(QuiesceError), anyio.move_on_after(_PATIENCE):
        await kernel.get("health")
        return "ok"
    return "the ledger does not answer"
