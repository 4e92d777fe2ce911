"""Serves the page and the API on loopback, to whoever holds the token."""

import secrets
import signal
import socket
from importlib.resources import files
from typing import Any

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quiesce import InvalidInput, Kernel, QuiesceError
from quiesce.contracts.http import serving

from ._api import Api
from ._routes import Route, routes
from ._views import Views

_ASSETS = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("app", "client", "dom", "pages", "session", "turn")
    },
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class _App:
    def __init__(self, answers: dict[Route, Any], port: int, token: str) -> None:
        self._routes = {(route.method, route.path): route for route in answers}
        self._answers = answers
        self._hosts = {f"{host}:{port}".removesuffix(":80") for host in ("127.0.0.1", "localhost")}
        self._authorization = f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        host, path = request.headers.get("host"), request.scope["path"]
        if host not in self._hosts or request.headers.get("origin") not in (None, f"http://{host}"):
            return _json({"error": "the Host or Origin is foreign: use the link that `quiesce ui` printed"}, 403)
        if request.method == "GET" and path in _ASSETS:
            name, kind = _ASSETS[path]
            return Response((files(__package__) / "page" / name).read_bytes(), media_type=kind)
        if not secrets.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
            return _json({"error": "the token is missing or wrong: use the link that `quiesce ui` printed"}, 401)
        if (route := self._routes.get((request.method, path))) is None:
            return _json({"error": f"there is no route {request.method} {path}"}, 404)
        try:
            answer = await self._answers[route](await route.read(request))
        except QuiesceError as error:
            return _json({"error": str(error)}, 400 if isinstance(error, InvalidInput) else 503)
        return answer if isinstance(answer, Response) else _json(answer)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def serve(kernel: Kernel, listener: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM."""
    port, token, stopping = listener.getsockname()[1], secrets.token_urlsafe(24), anyio.Event()
    app = _App(routes(Api(kernel, stopping.is_set)) | routes(Views(kernel)), port, token)
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with serving(app, listener):
            print(f"http://127.0.0.1:{port}/#token={token}", flush=True)
            await anext(signals)
            stopping.set()
