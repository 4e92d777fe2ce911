"""The routes, and what every request passes first: its caller, and the limit on its body."""

import inspect
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route

from quiesce import InvalidInput, Kernel, QuiesceError, admin, suggest
from quiesce.contracts.chat import ChatProtocol
from quiesce.contracts.names import agent_handler, agents_among
from quiesce.lowlevel import check_context
from quiesce.shared.responses import FAILURES, json, limited, response_to
from quiesce.shared.sections import agent_sections

from .._index import NotFound
from . import _listing
from ._caller import Caller
from ._protocols import protocols_of
from ._visit import Visit

Answering = Callable[..., Awaitable[Response]]

# An id may hold a slash, so the longer paths come first.
ROUTES: list[tuple[str, str, Answering]] = [
    ("GET", "/conversations", _listing.recent),
    ("POST", "/conversations", _listing.create),
    ("GET", "/conversations/{chat:path}/messages", _listing.messages),
    ("POST", "/conversations/{chat:path}/cancel", _listing.cancel),
    ("GET", "/conversations/{chat:path}", _listing.get),
    ("PATCH", "/conversations/{chat:path}", _listing.update),
    ("DELETE", "/conversations/{chat:path}", _listing.delete),
    ("GET", "/approvals", _listing.questions),
    ("POST", "/approvals/{id}", _listing.answer),
]


class Routes:
    def __init__(
        self, kernel: Kernel, identify: Callable[[Request], Any], agents: Collection[str] | None, max_bytes: int
    ) -> None:
        if isinstance(agents, str):
            raise InvalidInput(f'agents must be a list of names, such as ["{agents}"]')
        if agents is None:
            _require_one_agent(agent_sections(kernel.config))
        self._kernel = kernel
        self._identify = identify
        self._offered = None if agents is None else set(agents)
        self._known = set[str]()  # agents that some worker has been seen to have
        self._max_bytes = max_bytes
        self._protocols: list[ChatProtocol] = []  # those that `_protocol_routes` was made from
        self._protocol_routes: list[Route] = []

    def app(self) -> Starlette:
        routes = [self._route(*each) for each in ROUTES]
        rest = Route("/{path:path}", self._by_protocol, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
        return Starlette(routes=[*routes, rest])

    def _route(self, method: str, path: str, answer: Answering) -> Route:
        return Route(path, self._endpoint(path, answer), methods=[method])

    async def _by_protocol(self, request: Request) -> Response:
        """Protocols are plugins, which come and go while the app runs, so each request looks them up."""
        try:
            protocols = protocols_of(self._kernel)
        except QuiesceError as error:  # the kernel has not started
            return response_to(error)
        if protocols != self._protocols:
            self._protocol_routes = [self._route(*each) for protocol in protocols for each in protocol.routes()]
            self._protocols = protocols
        for route in self._protocol_routes:
            match, found = route.matches(request.scope)
            if match == Match.FULL:
                response: Response = await route.endpoint(Request({**request.scope, **found}, request.receive))
                return response
        return await self._endpoint("", _no_route)(request)

    def _endpoint(self, path: str, answer: Answering) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(unlimited: Request) -> Response:
            request = limited(unlimited, self._max_bytes)
            arguments = {name: request.path_params[name] for name in request.path_params.keys() & wanted}
            try:
                visit = Visit(self._kernel, await self._caller(request), request)
                if "{agent}" in path:
                    await self._check_agent(request.path_params["agent"], sending=request.method == "POST")
                return await answer(visit, **arguments)
            except NotFound as error:
                return json({"error": str(error)}, 404)
            except FAILURES as error:
                return response_to(error)

        wanted = inspect.signature(answer).parameters.keys()  # the host's own path may have parameters too
        return endpoint

    async def _caller(self, request: Request) -> Caller:
        is_async = inspect.iscoroutinefunction(self._identify)
        caller = self._identify(request) if is_async else await run_in_threadpool(self._identify, request)
        caller = await caller if inspect.isawaitable(caller) else caller
        if caller is None:
            raise HTTPException(401, "the caller is not known", {"www-authenticate": "Bearer"})
        if not isinstance(caller, Caller):
            raise TypeError(f"identify must return a Caller or None, not {type(caller).__name__}")
        check_context(caller.context)
        return caller

    async def _check_agent(self, agent: str, *, sending: bool) -> None:
        """A message to an agent that nobody has would hold up its conversation for ever."""
        absent = NotFound(f'there is no agent "{agent:.80}"')
        if self._offered is not None and agent not in self._offered:
            raise absent
        is_there = agent in self._known or agent_handler(agent) in self._kernel.mounts.handlers
        if not sending or (is_there and self._offered is not None):
            return
        running = agents_among(await admin.handlers(self._kernel))
        self._known.update(running)
        if self._offered is None:
            try:
                _require_one_agent({*self._known, *agent_sections(self._kernel.config)})
            except InvalidInput as error:  # the app's mistake, which its caller is not told
                raise QuiesceError(str(error)) from None
        if is_there or agent in running:
            return
        if self._offered is None:
            raise absent if running else HTTPException(503, "no worker is running: try again")
        if running:  # with none, the app's own list is believed, and the message waits for a worker
            raise HTTPException(503, f'no running worker has the agent "{agent}".{suggest(agent, running)}')


def _require_one_agent(agents: Collection[str]) -> None:
    if len(agents) > 1:
        names = ", ".join(sorted(agents))
        raise InvalidInput(f"there are several agents ({names}), so set `agents` to those that callers may talk to")


async def _no_route(visit: Visit) -> Response:
    raise NotFound(f"there is no route {visit.request.method} {visit.request.url.path:.200}")
