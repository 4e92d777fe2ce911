"""A route is a method that takes one struct, which is read from a GET's query or a POST's body, and an `Access`.

If the struct has a `session`, the member must see that session. A route that streams returns an async generator.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request

from quiesce import InvalidInput
from quiesce.console import Role
from quiesce.shared.responses import json_body, limited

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
    needs: Role
    needs_all_scopes: bool

    async def read(self, request: Request) -> Any:
        if self.method != "GET":
            return await json_body(limited(request, _LARGEST_BODY), self.takes)
        try:
            return msgspec.convert(dict(request.query_params), self.takes, strict=False)
        except ValueError as error:
            raise InvalidInput(f"the query does not fit this route: {error}") from None


def route(
    method: str, path: str, takes: type, *, needs: Role | None = None, needs_all_scopes: bool = False
) -> Callable[[F], F]:
    """By default a GET is for viewers, and anything else for operators."""
    usual: Role = "viewer" if method == "GET" else "operator"

    def mark(function: F) -> F:
        vars(function)["route"] = Route(method, path, takes, needs or usual, needs_all_scopes)
        return function

    return mark


def routes(owner: object) -> dict[Route, Any]:
    """The marked methods of an object or a class."""
    members = (getattr(owner, name) for name in dir(owner) if not name.startswith("_"))
    return {member.route: member for member in members if hasattr(member, "route")}
