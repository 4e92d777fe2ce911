"""Serves the console: on loopback to whoever holds the token, or to a proxy that says who is asking."""

import secrets
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from quiesce import Kernel
from quiesce.shared.http import serving

from ._app import App
from ._doors import TokenDoor, proxy_door
from ._settings import Proxy


@asynccontextmanager
async def console(kernel: Kernel, listener: socket.socket, proxy: Proxy | None = None) -> AsyncIterator[str]:
    """Yields the link."""
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if proxy:
        app = App(kernel, proxy_door(proxy), proxy.path)
        link = f"{address}{proxy.path.rstrip('/')}/"
    else:
        token = secrets.token_urlsafe(24)
        app = App(kernel, TokenDoor(port, token))
        link = f"{address}/#token={token}"
    async with app.running(), serving(app, listener):
        try:
            yield link
        finally:
            app.is_stopping = True


async def serve(kernel: Kernel, listener: socket.socket, proxy: Proxy | None) -> None:
    """Returns after SIGINT or SIGTERM."""
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with console(kernel, listener, proxy) as link:
            print(link, flush=True)
            await anext(signals)
