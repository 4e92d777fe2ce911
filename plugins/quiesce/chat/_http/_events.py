"""A response of server-sent events."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from quiesce import QuiesceError
from quiesce.lowlevel import background

Event = dict[str, Any]
Emit = Callable[[list[Event]], Awaitable[None]]

_PULSE = 15.0  # seconds between the comments that keep a proxy from closing a quiet stream
_STALLED = 4  # pulses for which a client may take nothing
_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache, no-transform", "x-accel-buffering": "no"}


class EventStream(Response):
    """Runs `tell` until it returns or the client goes. A fault of the ledger ends it with the event from `failure`."""

    def __init__(
        self,
        tell: Callable[[Emit], Awaitable[None]],
        failure: Callable[[str], Event],
        *,
        headers: Mapping[str, str] = {},
        ending: bytes = b"",
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**_HEADERS, **headers})
        self._tell, self._failure, self._ending = tell, failure, ending
        self._stalled: int | None = None  # for how many pulses a write has been waiting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(events: list[Event]) -> None:
            if events:
                self._stalled = 0
                await send(_body(b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in events])))
                self._stalled = None

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with background() as tasks:
            tasks.start_soon(self._keep_alive, receive, send, tasks.cancel_scope)
            try:
                await self._tell(emit)
            except QuiesceError as error:
                logging.getLogger("quiesce").warning("a stream to a client has failed: %s", error)
                await emit([self._failure("the server has lost track of this answer: reconnect")])
            await send(_body(self._ending, more=False))

    async def _keep_alive(self, receive: Receive, send: Send, stream: anyio.CancelScope) -> None:
        while (self._stalled or 0) < _STALLED:
            with anyio.move_on_after(_PULSE):
                while (await receive())["type"] != "http.disconnect":
                    pass
                break
            if self._stalled is not None:
                self._stalled += 1
                continue
            with anyio.move_on_after(_PULSE):
                await send(_body(b": alive\n\n"))
        stream.cancel()


def _body(data: bytes, *, more: bool = True) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": more}
