"""The ways in: the token of `quiesce ui`, a proxy's headers, or an application's own sign-in."""

import getpass
import inspect
import secrets
from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from quiesce import InvalidInput
from quiesce.console import Member
from quiesce.shared.rotating import Rotating

from ._settings import Proxy

SECRET_HEADER = "X-Quiesce-Proxy-Secret"
_SHORTEST_SECRET = 16


class Door(Protocol):
    is_shared: bool

    def check_site(self, request: Request) -> None:
        """Raises `HTTPException` if another site's page may have made the request."""

    async def member(self, request: Request) -> Member:
        """Raises `HTTPException` for a stranger."""


class TokenDoor:
    is_shared = False

    def __init__(self, port: int, token: str) -> None:
        self._hosts = {f"{host}:{port}".removesuffix(":80") for host in ("127.0.0.1", "localhost")}
        self._authorization = f"Bearer {token}".encode()
        self._member = Member(_login_name(), "operator", "all")

    def check_site(self, request: Request) -> None:
        host = request.headers.get("host")
        if host not in self._hosts or request.headers.get("origin") not in (None, f"http://{host}"):
            raise HTTPException(403, "the Host or Origin is foreign: use the link that `quiesce ui` printed")

    async def member(self, request: Request) -> Member:
        if not secrets.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
            raise HTTPException(401, "the token is missing or wrong: use the link that `quiesce ui` printed")
        return self._member


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container, whose user may have no name
        return "the token's holder"


class SignInDoor:
    is_shared = True

    def __init__(self, identify: Callable[[Request], Any]) -> None:
        self._identify = identify

    def check_site(self, request: Request) -> None:
        """A browser sends the sign-in with any site's request. Only a link to the page may come from elsewhere."""
        headers = request.headers
        is_read = request.method == "GET"
        if is_read and headers.get("sec-fetch-mode") == "navigate":
            return
        if "sec-fetch-site" in headers:
            is_foreign = headers["sec-fetch-site"] not in ("same-origin", "none")
        else:  # a browser sends that header only over HTTPS
            hosts = headers.get("host"), headers.get("x-forwarded-host")
            is_foreign = "origin" in headers and _host_of(headers["origin"]) not in hosts
        if is_foreign:
            raise HTTPException(403, "the request comes from another site")
        if not is_read and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send this request as application/json")  # which a form cannot

    async def member(self, request: Request) -> Member:
        if inspect.iscoroutinefunction(self._identify):
            member = self._identify(request)
        else:
            member = await run_in_threadpool(self._identify, request)
        found = await member if inspect.isawaitable(member) else member
        if found is None:
            raise HTTPException(401, "you are not signed in")
        if not isinstance(found, Member):
            raise TypeError(f"identify must return a Member or None, not {type(found).__name__}")
        return found


def _host_of(origin: str) -> str:
    try:
        return urlsplit(origin).netloc
    except ValueError:
        return ""


def proxy_door(proxy: Proxy) -> SignInDoor:
    """Anyone who reaches the port can send the headers, so they count only beside the proxy's secret."""
    secret = Rotating(proxy.secret_env)
    if len(secret.now()) < _SHORTEST_SECRET:
        raise InvalidInput(f"set {proxy.secret_env} to the proxy's secret, of {_SHORTEST_SECRET} characters or more")

    async def identify(request: Request) -> Member | None:
        given = request.headers.get(SECRET_HEADER, "").encode("latin-1")
        name = _only_header(request, proxy.user_header)
        if not (secrets.compare_digest(given, secret.now().encode()) and name):
            return None
        groups = {each.strip() for each in _only_header(request, proxy.groups_header).split(",")}
        for group in proxy.groups:  # the first alone, so that one group's role never reaches another's scopes
            if group.name in groups:
                return Member(name, group.role, group.scopes, group.agents)
        raise HTTPException(403, "none of your groups may use the console")

    return SignInDoor(identify)


def _only_header(request: Request, name: str) -> str:
    """Of two, one may be the client's own."""
    values = request.headers.getlist(name)
    if len(values) > 1:
        raise HTTPException(400, f"the proxy must replace the header {name}, and not add to it")
    return values[0].encode("latin-1").decode(errors="replace").strip() if values else ""
