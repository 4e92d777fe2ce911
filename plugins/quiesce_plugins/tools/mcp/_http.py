"""Serving over streamable HTTP: on loopback only, and only to the holder of a token."""

import hmac
import socket
import sys
from contextlib import nullcontext
from typing import Any

import anyio
import uvicorn
from mcp.server.lowlevel import Server
from starlette.responses import PlainTextResponse

from quiesce import InvalidInput


async def serve_http(server: Server[Any], port: int, token: str) -> None:
    app, expected = server.streamable_http_app(), f"Bearer {token}".encode()  # the SDK checks Host and Origin

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), expected):
            await app(scope, receive, send)
        else:
            refusal = PlainTextResponse("a valid bearer token is needed", 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)

    try:
        bound = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InvalidInput(f"cannot listen on port {port}: {error.strerror}") from None
    options = uvicorn.Config(
        guarded, interface="asgi3", lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=1
    )
    listener = uvicorn.Server(options)
    listener.capture_signals = nullcontext  # type: ignore[assignment,method-assign]  # they are the command's
    with bound:
        async with server.session_manager.run():
            print(f"serving http://127.0.0.1:{bound.getsockname()[1]}/mcp", file=sys.stderr, flush=True)
            try:
                await listener.serve([bound])
            finally:
                with anyio.CancelScope(shield=True):
                    if listener.started:
                        await listener.shutdown([bound])
