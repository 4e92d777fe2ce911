"""Says whether a worker is alive and ready, for a load balancer or an orchestrator, and serves its metrics."""

import os
import re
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
    host, port = _address(own) if kernel.role == "worker" else (own.host, None)
    if port is None:
        yield
        return
    async with AsyncExitStack() as stack:
        try:
            bound = stack.enter_context(listening(host, port, holder=(kernel, plugin.name)))
        except InvalidInput as error:
            raise config.error("plugin.health", str(error)) from None
        metrics = _start_metrics(plugin, kernel) if own.metrics else None
        await stack.enter_async_context(serving(partial(_answer, kernel, metrics), bound))
        yield


def _address(own: Settings) -> tuple[str, int | None]:
    """An image sets the variable, so that the same config opens no port on a developer's machine."""
    given = os.environ.get("QUIESCE_HEALTH")
    if not given:
        return own.host, own.port
    found = re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", given)
    if found is None or not 1 <= int(found[2]) <= 65535:
        raise InvalidInput(f'QUIESCE_HEALTH must be a host and a port, such as "0.0.0.0:8081", not "{given}"')
    return found[1], int(found[2])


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
