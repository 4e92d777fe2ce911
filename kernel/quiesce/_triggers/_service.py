"""Which service a worker belongs to. Only a service itself can say that one of its triggers is gone."""

import socket
import sys
from typing import NamedTuple

from .._values._config import Config, kernel_keys
from .._values._json import digest


class Service(NamedTuple):
    group: str
    copy: str  # tells apart the services whose `group` is the same only by chance


def service_of(config: Config) -> Service:
    """Without `worker.group`, the path of the config names it. But two images may both keep theirs in /app."""
    group = kernel_keys(config).worker.group
    if group:
        return Service(group, "")
    folder = config.root.stat().st_ino if config.root.exists() else None
    program = None if config.path else getattr(sys.modules.get("__main__"), "__file__", None)
    copy = digest(ascii((socket.gethostname(), folder, program)).encode())
    return Service(str(config.path or config.root), copy)
