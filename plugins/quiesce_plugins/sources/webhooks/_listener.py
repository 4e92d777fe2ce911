"""The ASGI app. It answers 202 only once the event is in the ledger."""

import os
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qs

import anyio
import msgspec

from quiesce import InvalidInput, Kernel, LedgerError

from . import _signatures
from ._settings import Route

_Receive = Callable[[], Awaitable[dict[str, Any]]]
_BODY_DEADLINE = 10.0


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


class Listener:
    def __init__(self, kernel: Kernel, routes: list[Route], max_bytes: int, rate: float) -> None:
        self._kernel = kernel
        self._routes = {route.path: (route, _key(route)) for route in routes}
        self._max_bytes = max_bytes
        self._rate = rate
        self._allowance = {route.path: (max(rate, 1), anyio.current_time()) for route in routes}

    async def __call__(self, scope: dict[str, Any], receive: _Receive, send: Callable[[Any], Awaitable[None]]) -> None:
        try:
            status, answer = 202, {"id": await self._accept(scope, receive)}
        except _Refused as refusal:
            status, answer = refusal.status, {"error": refusal.reason}
        except InvalidInput as error:
            status, answer = 400, {"error": str(error)}
        except LedgerError:
            status, answer = 503, {"error": "the event could not be stored"}
        headers = [(b"content-type", b"application/json"), *([(b"retry-after", b"1")] if status in (429, 503) else [])]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": msgspec.json.encode(answer)})

    async def _accept(self, scope: dict[str, Any], receive: _Receive) -> str:
        if scope["path"] not in self._routes:
            raise _Refused(404, "there is no such webhook")
        if scope["method"] != "POST":
            raise _Refused(405, "use POST")
        route, key = self._routes[scope["path"]]
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        body, github = await self._body(receive, int(headers.get("content-length", 0))), route.scheme == "github"
        if not (
            _signatures.github(key, headers, body)
            if github
            else _signatures.standard(key, headers, body, self._kernel.clock())
        ):
            raise _Refused(401, "the signature is missing, wrong or too old")
        self._spend(route.path)  # only now, or strangers could use up a real sender's allowance
        if not (delivery := headers.get("x-github-delivery" if github else "webhook-id")):
            raise _Refused(400, "the delivery id is missing")
        data = _parse(body)
        fields = data if isinstance(data, dict) else {}
        kind = (
            [headers.get("x-github-event"), fields.get("action")]
            if github
            else str(fields.get("type") or "").split(".")
        )
        tokens = [re.sub(r"[^\w-]", "_", token, flags=re.ASCII) for token in kind if token and isinstance(token, str)]
        return await self._kernel.emit(".".join([route.subject, *tokens]), data, id=f"{route.subject}:{delivery}")

    async def _body(self, receive: _Receive, declared: int) -> bytes:
        body, more = bytearray(), True
        with anyio.move_on_after(_BODY_DEADLINE):
            while more and max(declared, len(body)) <= self._max_bytes:
                message = await receive()
                body += message.get("body", b"")
                more = message.get("more_body", False)
        if max(declared, len(body)) > self._max_bytes:
            raise _Refused(413, f"the body is larger than {self._max_bytes} bytes")
        if more:
            raise _Refused(408, "the body came too slowly")
        return bytes(body)

    def _spend(self, path: str) -> None:
        (left, then), now = self._allowance[path], anyio.current_time()
        if (left := min(left + (now - then) * self._rate, max(self._rate, 1))) < 1:
            raise _Refused(429, f"more than {self._rate:g} requests a second")
        self._allowance[path] = left - 1, now


def _key(route: Route) -> bytes:
    if not (secret := os.environ.get(route.secret_env)):
        raise InvalidInput(f"set {route.secret_env} to the secret of {route.path}")
    return _signatures.key_from(secret, route.scheme)


def _parse(body: bytes) -> Any:
    try:  # GitHub's default content type is a form with one field
        return msgspec.json.decode(parse_qs(body.decode())["payload"][0] if body.startswith(b"payload=") else body)
    except (ValueError, KeyError, RecursionError) as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None
