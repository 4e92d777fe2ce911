"""The ASGI app. It accepts a request only once the event is in the ledger."""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import msgspec

from quiesce import InvalidInput, Kernel, LedgerError
from quiesce.lowlevel import trace_headers
from quiesce.shared.rotating import Rotating

from ._schemes import SCHEMES, Request, Scheme
from ._settings import Route

_Receive = Callable[[], Awaitable[dict[str, Any]]]
_BODY_DEADLINE = 10.0


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason


class Listener:
    def __init__(self, kernel: Kernel, routes: list[Route], max_bytes: int, rate: float) -> None:
        self._kernel = kernel
        self._routes = {route.path: (route, _Verifier(route)) for route in routes}
        self._max_bytes = max_bytes
        self._rate = rate
        self._allowance = {route.path: (max(rate, 1), anyio.current_time()) for route in routes}

    async def __call__(self, scope: dict[str, Any], receive: _Receive, send: Callable[[Any], Awaitable[None]]) -> None:
        try:
            status, answer = await self._accept(scope, receive)
        except _Refused as refusal:
            status = refusal.status
            answer = {"error": refusal.reason}
        except InvalidInput as error:
            status = 400
            answer = {"error": str(error)}
        except LedgerError:
            status = 503
            answer = {"error": "the event could not be stored"}
        headers = [] if answer is None else [(b"content-type", b"application/json")]
        headers += [(b"retry-after", b"1")] if status in (429, 503) else []
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": b"" if answer is None else msgspec.json.encode(answer)})

    async def _accept(self, scope: dict[str, Any], receive: _Receive) -> tuple[int, Any]:
        if scope["path"] not in self._routes:
            raise _Refused(404, "there is no such webhook")
        if scope["method"] != "POST":
            raise _Refused(405, "use POST")
        route, verifier = self._routes[scope["path"]]
        scheme = verifier.scheme()
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        body = await self._body(receive, int(headers.get("content-length", 0)))
        request = Request(headers, body, self._kernel.clock())
        if scheme.is_probe(request):
            return 200, None
        if not scheme.is_signed(request):
            raise _Refused(401, "the signature is missing, wrong or too old")
        self._spend(route.path)  # only now, or strangers could use up a real sender's allowance
        answer = scheme.handshake(request)
        if answer is not None:
            return 200, answer
        delivery = scheme.delivery(request)
        if not delivery.id:
            raise _Refused(400, "the delivery id is missing")
        tokens = [re.sub(r"[^\w-]", "_", token, flags=re.ASCII) for token in delivery.kind if token]
        kept = {name: headers[name] for name in map(str.lower, route.headers) if name in headers}
        kept |= delivery.headers
        kept |= trace_headers(headers)
        subject = ".".join([route.subject, *tokens])
        id = f"{route.subject}:{delivery.id}"
        return scheme.accepted, scheme.receipt(await self._kernel.emit(subject, delivery.data, id=id, headers=kept))

    async def _body(self, receive: _Receive, declared: int) -> bytes:
        body = bytearray()
        more = True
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
        left = min(left + (now - then) * self._rate, max(self._rate, 1))
        if left < 1:
            raise _Refused(429, f"more than {self._rate:g} requests a second")
        self._allowance[path] = left - 1, now


class _Verifier:
    """A route's scheme, with the secret that the route has now."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._secret = Rotating(route.secret_env)
        self._made_with = self._secret.now()
        if not self._made_with:
            raise InvalidInput(f"set {route.secret_env} to the secret of {route.path}")
        self._scheme = SCHEMES[route.scheme](route, self._made_with)

    def scheme(self) -> Scheme:
        secret = self._secret.now()
        if secret != self._made_with:
            try:
                self._scheme = SCHEMES[self._route.scheme](self._route, secret)
            except InvalidInput as error:
                logging.getLogger("quiesce").warning("the new secret of %s is unusable: %s", self._route.path, error)
                raise _Refused(503, "the webhook's secret is unusable") from None
            self._made_with = secret
        return self._scheme
