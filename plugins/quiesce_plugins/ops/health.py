"""Answers `GET /health` on a worker, for a load balancer or an orchestrator."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Annotated, Any

import anyio
import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, QuiesceError, lifespan, settings
from quiesce.contracts.http import listening, serving

ROUTE = "GET /health"
_PATIENCE = 3.0


@settings
class Settings(msgspec.Struct):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    host: str = "127.0.0.1"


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
        await stack.enter_async_context(serving(partial(_answer, kernel), bound))
        yield


async def _answer(kernel: Kernel, scope: dict[str, Any], receive: Any, send: Any) -> None:
    from starlette.responses import JSONResponse

    if f"{scope['method']} {scope['path']}" == ROUTE:
        state = await _state(kernel)
        status = 200 if state == "ok" else 503
    else:
        state, status = f"ask for {ROUTE}", 404
    await JSONResponse({"status": state}, status)(scope, receive, send)


async def _state(kernel: Kernel) -> str:
    if kernel.worker_id is None:
        return "starting or draining"
    with suppress(QuiesceError), anyio.move_on_after(_PATIENCE):
        await kernel.get("health")
        return "ok"
    return "the ledger does not answer"
