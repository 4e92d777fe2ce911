"""`[webhooks]`: an HTTP listener that turns signed requests into events."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack

import anyio
import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, lifespan, settings
from quiesce.shared.http import listening, serving

from ._settings import Section


@settings(top_level=True)
class Settings(msgspec.Struct):
    webhooks: Section | None = None


@lifespan
def listen(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> Iterator[None]:
    section = own.webhooks
    if section is None or kernel.role != "worker":
        yield
        return
    from ._listener import Listener

    async def serve(listener: Listener, bound: socket.socket) -> None:
        async with serving(listener, bound, connections=256):
            await anyio.sleep_forever()

    with ExitStack() as stack:
        try:
            listener = Listener(kernel, section.routes, section.max_bytes, section.rate)
            # Other workers on this machine may share the port.
            port = listening(section.host, section.port, holder=(kernel, plugin.name), shared=True)
            plugin.spawn(serve, listener, stack.enter_context(port))
        except InvalidInput as error:
            raise config.error("webhooks", str(error)) from None
        yield
