"""`[http]`: a worker serves its agents and their conversations, to the holders of a token."""

import hmac
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any

import anyio
import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, lifespan, settings
from quiesce.shared.http import listening, serving
from quiesce.shared.rotating import Rotating
from quiesce.shared.sections import warn_of_unknown_agents


class _Section(msgspec.Struct):
    token_env: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8080
    host: str = "127.0.0.1"
    agents: list[str] | None = None
    scope_header: str | None = None
    context_header: str | None = None
    may_approve: bool = False
    origins: list[str] = []
    max_bytes: Annotated[int, msgspec.Meta(ge=1)] = 8 << 20


@settings(top_level=True)
class Settings(msgspec.Struct):
    http: _Section | None = None


@lifespan
def listen(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> Iterator[None]:
    section = own.http
    if section is None or kernel.role != "worker":
        yield
        return
    token = Rotating(section.token_env)
    if not token.now():
        raise config.error("http", f"needs a token in the variable {section.token_env}, which is not set")
    with ExitStack() as stack:
        try:  # other workers on this machine may share the port
            app = _app(kernel, section, token)
            port = stack.enter_context(listening(section.host, section.port, holder=(kernel, plugin.name), shared=True))
        except InvalidInput as error:
            raise config.error("http", str(error)) from None
        plugin.spawn(_serve, app, port)
        plugin.spawn(warn_of_unknown_agents, kernel, config, "http", section.agents or ())
        yield


async def _serve(app: Any, port: socket.socket) -> None:
    async with serving(app, port):
        await anyio.sleep_forever()


def _app(kernel: Kernel, section: _Section, token: Rotating) -> Any:
    from starlette.middleware.cors import CORSMiddleware

    from quiesce.chat import Caller, asgi_app

    async def identify(request: Any) -> Caller | None:
        scheme, _, given = _header(request, "authorization").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token.now().encode()):
            return None
        try:
            scope = _header(request, section.scope_header).decode() if section.scope_header else None
            context = msgspec.json.decode(_header(request, section.context_header) or b"{}", type=dict)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"the scope must be UTF-8 text, and the context a JSON object: {error}") from None
        if scope == "":
            raise InvalidInput(f"the header {section.scope_header} must name a scope")
        return Caller(scope, context, may_approve=section.may_approve)

    app = asgi_app(kernel, identify, agents=section.agents, max_bytes=section.max_bytes)
    return CORSMiddleware(app, section.origins, allow_methods=["*"], allow_headers=["*"]) if section.origins else app


def _header(request: Any, name: str | None) -> bytes:
    return bytes(request.headers.get(name, "").encode("latin-1")) if name else b""
