"""`[webhooks]`: an HTTP listener that turns signed requests into events."""

import socket
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Annotated

import anyio
import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, lifespan, settings

from ._listener import Listener, Route


class _Section(msgspec.Struct):
    routes: list[Route]
    host: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 8787
    max_body: Annotated[int, msgspec.Meta(ge=1, le=8 << 20)] = 1 << 20
    rate: Annotated[float, msgspec.Meta(gt=0)] = 100.0


@settings(top_level=True)
class Settings(msgspec.Struct):
    webhooks: _Section | None = None


@lifespan
def listen(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> Iterator[None]:
    if (section := own.webhooks) is None or kernel.role != "worker":
        yield
        return
    try:
        listener = Listener(kernel, section.routes, section.max_body, section.rate)
        family = socket.AF_INET6 if ":" in section.host else socket.AF_INET
        # The port is shared: with the version that a reload replaces, and with other workers on this machine.
        bound = socket.create_server((section.host, section.port), family=family, reuse_port=True)
    except InvalidInput as error:
        raise config.error("webhooks", str(error)) from None
    except OSError as error:
        raise config.error("webhooks", f"cannot listen on {section.host}:{section.port}: {error.strerror}") from None
    with bound:
        plugin.spawn(_serve, listener, bound)
        yield


async def _serve(listener: Listener, bound: socket.socket) -> None:
    import uvicorn

    options = uvicorn.Config(
        listener, interface="asgi3", lifespan="off", ws="none", log_config=None, access_log=False,
        server_header=False, limit_concurrency=256, timeout_graceful_shutdown=2,
    )  # fmt: skip
    server = uvicorn.Server(options)
    server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]  # they are the application's
    try:
        await server.serve([bound])
    finally:
        with anyio.CancelScope(shield=True):
            if server.started:
                await server.shutdown([bound])
