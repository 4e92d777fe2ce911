"""`[webhooks]`: an HTTP listener that turns signed requests into events."""

import socket
from collections.abc import Iterator

import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, lifespan, settings

from ._settings import Section


@settings(top_level=True)
class Settings(msgspec.Struct):
    webhooks: Section | None = None


@lifespan
def listen(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> Iterator[None]:
    if (section := own.webhooks) is None or kernel.role != "worker":
        yield
        return
    from ._listener import Listener, serve

    try:
        listener = Listener(kernel, section.routes, section.max_bytes, section.rate)
        family = socket.AF_INET6 if ":" in section.host else socket.AF_INET
        # The port is shared: with the version that a reload replaces, and with other workers on this machine.
        bound = socket.create_server((section.host, section.port), family=family, reuse_port=True)
    except InvalidInput as error:
        raise config.error("webhooks", str(error)) from None
    except OSError as error:
        raise config.error("webhooks", f"cannot listen on {section.host}:{section.port}: {error.strerror}") from None
    with bound:
        plugin.spawn(serve, listener, bound)
        yield
