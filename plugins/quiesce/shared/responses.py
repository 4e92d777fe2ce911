"""What the console's routes and the chat's share: JSON in and out, errors, and streams. It imports Starlette."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from sse_starlette.sse import SendTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from quiesce import InvalidInput, QuiesceError
from quiesce.lowlevel import decode_json, decode_text

__all__ = ["FAILURES", "Emit", "Event", "EventStream", "json", "json_body", "limited", "response_to"]

Event = dict[str, Any]
Emit = Callable[[list[Any]], Awaitable[None]]

FAILURES = (HTTPException, QuiesceError, ClientDisconnect)  # those that `response_to` takes
_PULSE = 15.0  # seconds between the comments that keep a proxy from closing a quiet stream
_STALLED = 45.0  # seconds for which a pulse may wait, so that a client that takes nothing for a minute is dropped
_GRACE = 30.0  # seconds in which a stream may still end by itself, once the host's server is told to stop


def json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    headers = {"cache-control": "no-store", **(headers or {})}
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def limited(request: Request, max_bytes: int) -> Request:
    """The same request. Reading a longer body from it is a 413, at once if its length is declared."""
    declared = request.headers.get("content-length", "")
    size = 0

    async def receive() -> Message:
        nonlocal size
        if not (declared.isdecimal() and float(declared) > max_bytes):
            message = await request.receive()
            size += len(message.get("body", b""))
            if size <= max_bytes:
                return message
        raise HTTPException(413, f"the body may have at most {max_bytes:,} bytes")

    return Request(request.scope, receive)


async def json_body(request: Request, kind: type) -> Any:
    """An empty one is read as `{}`."""
    try:
        text = decode_text(await request.body())
    except UnicodeDecodeError:
        raise InvalidInput("the body is not UTF-8 text") from None
    return decode_json(text or "{}", kind, "the body")


def response_to(error: Exception, *, is_operator: bool = False) -> Response:
    """Only an operator is told why the service has failed. For anyone else that goes to the log."""
    if isinstance(error, HTTPException):
        return json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, InvalidInput):
        return json({"error": str(error)}, 400)
    if is_operator:
        return json({"error": str(error)}, 503)
    logging.getLogger("quiesce").warning("cannot answer a request: %s", error)
    return json({"error": "the service is not available: try again"}, 503)


class EventStream(EventSourceResponse):
    """Runs `tell` until it returns or the client goes. A fault of the ledger ends it with the event from `failure`."""

    def __init__(
        self,
        tell: Callable[[Emit], Awaitable[None]],
        failure: Callable[[str], Event],
        *,
        headers: Mapping[str, str] = {},
        ending: bytes = b"",
        is_operator: bool = False,
    ) -> None:
        self._tell = tell
        self._failure = failure
        self._ending = ending
        self._is_operator = is_operator
        super().__init__(
            self._body(),
            headers={"cache-control": "no-cache, no-transform", **headers},
            ping=_PULSE,
            ping_message_factory=lambda: ServerSentEvent(comment="alive", sep="\n"),
            send_timeout=_STALLED,
            shutdown_grace_period=_GRACE,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with suppress(SendTimeoutError):  # of a pulse, which a client that takes nothing holds up too
            await super().__call__(scope, receive, send)

    async def _body(self) -> AsyncIterator[bytes]:
        try:
            await self._tell(self._emit)
        except QuiesceError as error:
            logging.getLogger("quiesce").warning("a stream to a client has failed: %s", error)
            said = str(error) if self._is_operator else "the server has lost track of this answer: reconnect"
            await self._emit([self._failure(said)])
        if self._ending:
            yield self._ending

    async def _emit(self, events: list[Any]) -> None:
        """Past any queue, so that a slow client holds `tell` back, which then has more to say in each piece."""
        if events:
            body = b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in events])
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
