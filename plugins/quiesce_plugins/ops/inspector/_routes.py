"""A route is a method that takes one struct, which is read from a GET's query or a POST's body."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from quiesce import InvalidInput, QuiesceError

F = TypeVar("F")
PAGE = 50  # rows in one answer
Position = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # in a log
_LARGEST_BODY = 8 * 2**20


class Nothing(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Route(NamedTuple):
    method: str
    path: str
    takes: type

    async def read(self, request: Request) -> Any:
        try:
            if self.method == "GET":
                return msgspec.convert(dict(request.query_params), self.takes, strict=False)
            return msgspec.json.decode(await _body(request), type=self.takes)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            part = "query" if self.method == "GET" else "body"
            raise InvalidInput(f"the {part} does not fit this route: {error}") from None


def route(method: str, path: str, takes: type) -> Callable[[F], F]:
    def mark(function: F) -> F:
        vars(function)["route"] = Route(method, path, takes)
        return function

    return mark


def routes(owner: object) -> dict[Route, Any]:
    """The marked methods of an object or a class."""
    members = (getattr(owner, name) for name in dir(owner) if not name.startswith("_"))
    return {member.route: member for member in members if hasattr(member, "route")}


async def _body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_BODY:
            raise InvalidInput("it is larger than 8 MiB")
    return body


def event_stream(items: AsyncIterator[Any]) -> Response:
    async def lines() -> AsyncIterator[bytes]:
        try:
            async for item in items:
                yield b"data: %b\n\n" % msgspec.json.encode(item)
        except QuiesceError as error:
            yield b"data: %b\n\n" % msgspec.json.encode({"type": "error", "error": str(error)})

    return StreamingResponse(lines(), media_type="text/event-stream")
