"""A route is a method that takes one struct, which is read from a GET's query or a POST's body."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple, TypeVar, cast

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from quiesce import InvalidInput
from quiesce.shared.responses import Emit, EventStream, json_body, limited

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
        if self.method != "GET":
            return await json_body(limited(request, _LARGEST_BODY), self.takes)
        try:
            return msgspec.convert(dict(request.query_params), self.takes, strict=False)
        except ValueError as error:
            raise InvalidInput(f"the query does not fit this route: {error}") from None


def route(method: str, path: str, takes: type) -> Callable[[F], F]:
    def mark(function: F) -> F:
        vars(function)["route"] = Route(method, path, takes)
        return function

    return mark


def routes(owner: object) -> dict[Route, Any]:
    """The marked methods of an object or a class."""
    members = (getattr(owner, name) for name in dir(owner) if not name.startswith("_"))
    return {member.route: member for member in members if hasattr(member, "route")}


def event_stream(items: AsyncIterator[Any]) -> Response:
    async def tell(emit: Emit) -> None:
        async with aclosing(cast(AsyncGenerator[Any, None], items)):
            async for item in items:
                await emit([item])

    return EventStream(tell, lambda said: {"type": "error", "error": said}, is_operator=True)
