"""The ASGI app. Starlette is imported only when one is made."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

from quiesce import Kernel

from ._caller import Caller

__all__ = ["Caller", "asgi_app"]


def asgi_app(
    kernel: Kernel,
    identify: Callable[[Any], Caller | Awaitable[Caller | None] | None],
    *,
    agents: Collection[str] | None = None,
    max_bytes: int = 8 << 20,
) -> Callable[..., Awaitable[None]]:
    """An app to mount in FastAPI or Starlette. The kernel need not be running yet.

    `identify` takes a Starlette `Request`, and returns who makes it, or None for a 401.
    `agents` are those that callers may talk to. They may be left out only if there is just one.
    """
    from ._routes import Routes

    return Routes(kernel, identify, agents, max_bytes).app()
