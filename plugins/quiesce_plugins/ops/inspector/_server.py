"""Serves the page and the API on loopback, to whoever holds the token."""

import base64
import hashlib
import secrets
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quiesce import Kernel
from quiesce.shared.http import serving
from quiesce.shared.responses import FAILURES, json, response_to

from ._api import Api
from ._routes import Route, routes
from .views import view_routes
from .watching import watching

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}


def _assets() -> dict[str, tuple[bytes, str]]:
    found = {f"/{file.relative_to(_PAGE).as_posix()}": file for file in _PAGE.rglob("*") if file.suffix in _TYPES}
    found["/"] = found.pop("/index.html")
    return {path: (file.read_bytes(), _TYPES[file.suffix]) for path, file in found.items()}


def _headers(index: bytes) -> dict[str, str]:
    """The page can load nothing from another host, and no script but its own files and its import map."""
    import_map = index.partition(b'<script type="importmap">')[2].partition(b"</script>")[0]
    digest = base64.b64encode(hashlib.sha256(import_map).digest()).decode()
    return {
        "content-security-policy": f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-store",
    }


class _App:
    def __init__(self, answers: dict[Route, Any], port: int, token: str) -> None:
        self._routes = {(route.method, route.path): route for route in answers}
        self._answers = answers
        self._assets = _assets()
        self._headers = _headers(self._assets["/"][0])
        self._hosts = {f"{host}:{port}".removesuffix(":80") for host in ("127.0.0.1", "localhost")}
        self._authorization = f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        response.headers.update(self._headers)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        host = request.headers.get("host")
        path = request.scope["path"]
        if host not in self._hosts or request.headers.get("origin") not in (None, f"http://{host}"):
            return json({"error": "the Host or Origin is foreign: use the link that `quiesce ui` printed"}, 403)
        if request.method == "GET" and path in self._assets:
            content, kind = self._assets[path]
            return Response(content, media_type=kind)
        if not secrets.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
            return json({"error": "the token is missing or wrong: use the link that `quiesce ui` printed"}, 401)
        route = self._routes.get((request.method, path))
        if route is None:
            return json({"error": f"there is no route {request.method} {path}"}, 404)
        try:
            answer = await self._answers[route](await route.read(request))
        except FAILURES as error:
            return response_to(error, is_operator=True)
        return answer if isinstance(answer, Response) else json(answer)


@asynccontextmanager
async def console(kernel: Kernel, listener: socket.socket) -> AsyncIterator[str]:
    """Yields the link."""
    port = listener.getsockname()[1]
    token = secrets.token_urlsafe(24)
    stopping = anyio.Event()
    async with watching(kernel) as deployment:
        answers = routes(Api(deployment, stopping.is_set)) | view_routes(deployment, stopping.is_set)
        async with serving(_App(answers, port, token), listener):
            try:
                yield f"http://127.0.0.1:{port}/#token={token}"
            finally:
                stopping.set()


async def serve(kernel: Kernel, listener: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with console(kernel, listener) as link:
            print(link, flush=True)
            await anext(signals)
