"""The handle that a plugin has on its own running version."""

from collections.abc import Awaitable, Callable
from typing import Any


class Plugin:
    """What a plugin's own functions can ask for by type, to mount things and start tasks while it runs.

    An installed plugin loads in every project. `is_configured` says that this one lists it, or has a section for it.
    """

    def __init__(
        self,
        name: str,
        is_configured: bool,
        mount: Callable[..., Callable[[], None]],
        spawn: Callable[..., None],
        report: Callable[[str, str | None], Awaitable[None]],
    ) -> None:
        self.name = name
        self.is_configured = is_configured
        self._mount = mount
        self._spawn = spawn
        self._report = report

    def mount(
        self, service: Any, *, name: str | None = None, contract: type | None = None, fallback: bool = False
    ) -> Callable[[], None]:
        """Mount a `Tool`, `Handler`, `Trigger`, marked function or any other service, and return the undo.

        A `fallback` is used only while no other plugin mounts the same name. A `@hookimpl` function can be mounted
        only while the plugin starts, and stays for as long as this version does.
        """
        return self._mount(service, name, contract, fallback)

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run a background task from when this version goes live until it is replaced or unloaded.

        If it raises, the plugin is degraded, and the task starts again after a pause that grows.
        """
        self._spawn(function, *args)

    async def report(self, part: str, trouble: str | None) -> None:
        """Say what is wrong with a part of the plugin that keeps trying by itself, or with None that it works again."""
        await self._report(part, trouble)
