"""The documents that a viewer may find: everyone's, and its scope's."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

from quiesce import Kernel, Plugin
from quiesce.contracts.search import Entry, Shelf
from quiesce.contracts.tools import Viewer

from ._documents import Documents, Report

_SCOPES = 64


class Library:
    kind = "document"

    def __init__(self, kernel: Kernel, plugin: Plugin) -> None:
        self._shared = Documents(kernel, plugin, None)
        self._recent = lru_cache(_SCOPES)(partial(Documents, kernel, plugin))

    async def shelves(self, viewer: Viewer) -> Sequence[Shelf]:
        shared = await self._shared.shelf()
        if viewer.scope is None or not self._shared.scopes_have_some:
            return [shared]
        return [shared, await self._of(viewer.scope).shelf()]

    def page(self, entry: Entry, room: int) -> str:
        return str(entry.value)

    async def index(
        self, paths: Sequence[Path], progress: Callable[[int, int], None], scope: str | None = None
    ) -> Report:
        """Add files and folders to those that are followed, and read what has changed in all of them."""
        if scope is not None:
            await self._shared.leave_out(paths)
        return await self._of(scope).index(paths, progress)

    async def remove(self, paths: Sequence[Path], scope: str | None = None) -> Report:
        return await self._of(scope).remove(paths)

    def _of(self, scope: str | None) -> Documents:
        return self._shared if scope is None else self._recent(scope)
