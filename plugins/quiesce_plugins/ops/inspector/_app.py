"""The console's ASGI app, and what every request passes: its site, its member, their role and their scopes."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from quiesce import Kernel
from quiesce.console import Member
from quiesce.lowlevel import trace_headers
from quiesce.shared.responses import FAILURES, json, response_to

from ._access import Access
from ._api import Api
from ._assets import page_headers, read_assets
from ._doors import Door, SignInDoor
from ._routes import Route, routes
from ._streams import event_stream
from .views import view_routes
from .watching import Deployment, watching


class App:
    def __init__(self, kernel: Kernel, door: Door, path: str = "") -> None:
        self.routes: dict[Route, Any] = {}
        self.is_stopping = False
        self._kernel = kernel
        self._door = door
        self._path = path.rstrip("/")
        self._by_line: dict[tuple[str, str], Route] = {}
        self._deployment: Deployment | None = None
        self._assets = read_assets()
        self._headers = page_headers(self._assets["/"][0])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        def stopping() -> bool:
            return self.is_stopping

        async with watching(self._kernel) as deployment:
            self.routes = routes(Api(deployment, stopping)) | view_routes(deployment, stopping)
            self._by_line = {(route.method, route.path): route for route in self.routes}
            self._deployment = deployment
            self.is_stopping = False
            try:
                yield
            finally:
                self.is_stopping = True
                self._deployment = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            response = await self._respond(Request(scope, receive))
        except FAILURES as error:
            response = response_to(error)
        response.headers.update(self._headers)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        self._door.check_site(request)
        path = _below(_below_mount(request.scope), self._path)
        if not path:  # the page's links are relative
            return RedirectResponse(f"./{request.scope['path'].rpartition('/')[2]}/")
        if request.method == "GET" and path in self._assets:
            content, kind = self._assets[path]
            return Response(content, media_type=kind)
        member = await self._door.member(request)
        if self._deployment is None:
            raise HTTPException(503, "the console is not running: enter `console.running()` in the app's lifespan")
        route = self._by_line.get((request.method, path))
        if route is None:
            raise HTTPException(404, f"there is no route {request.method} {path}")
        access = Access(self._deployment, member, trace_headers(request.headers))
        try:
            answer = await self._answer(route, request, access)
        except FAILURES as error:
            return response_to(error, is_operator=access.sees_all)  # a ledger's error may name any scope's key
        if not isinstance(answer, AsyncGenerator):
            return json(answer)
        recheck = partial(self._is_still, request, member) if self._door.is_shared else None
        return event_stream(answer, recheck, tells_why=access.sees_all)

    async def _answer(self, route: Route, request: Request, access: Access) -> Any:
        if not access.member.may_act_as(route.needs):
            raise HTTPException(403, f'this needs the role "{route.needs}", and yours is "{access.member.role}"')
        if route.needs_all_scopes and not access.sees_all:
            raise HTTPException(403, "this is only for those who see every scope")
        given = await route.read(request)
        session = getattr(given, "session", None)
        if session is None:
            return await self.routes[route](given, access)
        await access.require_session(session)
        answer = await self.routes[route](given, access)
        if route.method == "GET":  # it may have been deleted meanwhile, and its name taken by another scope
            await access.require_session(session)
        return answer

    async def _is_still(self, request: Request, member: Member) -> bool:
        try:
            return await self._door.member(request) == member
        except FAILURES:
            return False


def _below_mount(scope: Scope) -> str:
    """With `FastAPI(root_path=...)`, the proxy's path is in `root_path` but may not be in `path`."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    if f"{path}/".startswith(f"{root}/"):
        return path.removeprefix(root)
    return _below(path, root.removeprefix(scope.get("app_root_path", "")))


def _below(path: str, root: str) -> str:
    """A proxy or a server may have taken the root off already."""
    return path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path


def shared_app(kernel: Kernel, identify: Callable[[Request], Any]) -> App:
    return App(kernel, SignInDoor(identify))
