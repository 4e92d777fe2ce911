"""Serving an ASGI app from a plugin or a command. Signals stay the application's."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext

import anyio

from quiesce import InvalidInput

__all__ = ["listening", "serving"]

_GRACE = 2  # seconds for the requests in flight when a server stops
_held: dict[tuple[Hashable, str, int], list[socket.socket]] = {}


@contextmanager
def listening(host: str, port: int, *, holder: Hashable = None, shared: bool = False) -> Iterator[socket.socket]:
    """A listening socket, or `InvalidInput`. Other processes may listen on a `shared` port too.

    A reload starts a plugin's new version before it stops the old. Give both the same `holder`, such as
    `(kernel, plugin.name)`, and they get one socket, so that no connection is refused in between.
    """
    key = object() if holder is None else holder, host, port
    if key in _held:
        bound = _held[key][0].dup()
    else:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            bound = socket.create_server((host, port), family=family, reuse_port=shared)
        except OSError as error:
            raise InvalidInput(f"cannot listen on {host}:{port}: {error.strerror}") from None
        # Connections inherit it. asyncio would not set it for these, and each answer would wait 40 ms for an ACK.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _held.setdefault(key, []).append(bound)
    try:
        with bound:
            yield bound
    finally:
        _held[key].remove(bound)
        if not _held[key]:
            del _held[key]


@asynccontextmanager
async def serving(
    app: Callable[..., Awaitable[None]], bound: socket.socket, *, connections: int | None = None
) -> AsyncIterator[None]:
    """Answer requests until the block ends. Past `connections` at once, the answer is 503."""
    import uvicorn

    options = uvicorn.Config(
        app, interface="asgi3", lifespan="off", ws="none", log_config=None, access_log=False,
        server_header=False, limit_concurrency=connections, timeout_graceful_shutdown=_GRACE,
    )  # fmt: skip
    server = uvicorn.Server(options)
    server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]

    async def serve() -> None:
        # Shielded, since uvicorn closes its connections only if it is asked to stop. It closes its socket too.
        with anyio.CancelScope(shield=True), bound.dup() as own:
            await server.serve([own])

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        try:
            while not server.started:
                await anyio.lowlevel.checkpoint()
            yield
        finally:
            server.should_exit = True
