"""Serving over streamable HTTP: on loopback only, and only to the holder of a token."""

import hmac
import sys
from typing import Any

import anyio
from mcp.server.lowlevel import Server
from starlette.responses import PlainTextResponse

from quiesce.shared.http import listening, serving


async def serve_http(server: Server[Any], port: int, token: str) -> None:
    app, expected = server.streamable_http_app(), f"Bearer {token}".encode()  # the SDK checks Host and Origin

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), expected):
            await app(scope, receive, send)
        else:
            refusal = PlainTextResponse("a valid bearer token is needed", 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)

    with listening("127.0.0.1", port) as bound:
        async with server.session_manager.run(), serving(guarded, bound):
            print(f"serving http://127.0.0.1:{bound.getsockname()[1]}/mcp", file=sys.stderr, flush=True)
            await anyio.sleep_forever()
