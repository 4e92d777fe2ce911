"""Answers `GET /health` on a worker, for a load balancer or an orchestrator."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from functools import partial
from typing import Annotated

import anyio
import msgspec

from quiesce import InvalidInput, Kernel, QuiesceError, lifespan, settings

ROUTE = "GET /health"
_PATIENCE = 3.0


@settings
class Settings(msgspec.Struct):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    host: str = "127.0.0.1"


@lifespan
async def listen(kernel: Kernel, own: Settings) -> AsyncIterator[None]:
    if own.port is None or kernel.role != "worker":
        yield
        return
    try:
        server = await asyncio.start_server(partial(_answer, kernel), own.host, own.port)
    except OSError as error:
        raise InvalidInput(f"[plugin.health] cannot listen on {own.host}:{own.port}: {error.strerror}") from None
    with closing(server):
        yield


async def _answer(kernel: Kernel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError), anyio.move_on_after(2 * _PATIENCE):
        request = await reader.readuntil(b"\r\n\r\n")
        if request.split()[:2] == ROUTE.encode().split():
            state = await _state(kernel)
            status = "200 OK" if state == "ok" else "503 Service Unavailable"
        else:
            state, status = f"ask for {ROUTE}", "404 Not Found"
        body = msgspec.json.encode({"status": state}).decode()
        headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
        writer.write(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}".encode())
        await writer.drain()


async def _state(kernel: Kernel) -> str:
    if kernel.worker_id is None:
        return "starting or draining"
    with suppress(QuiesceError), anyio.move_on_after(_PATIENCE):
        await kernel.get("health")
        return "ok"
    return "the ledger does not answer"
