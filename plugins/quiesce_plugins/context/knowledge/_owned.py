"""The paths that scopes own, which the shared index leaves out.

A path stays owned after its scope has removed it or been erased, since its files are no more public than before. So
the ledger keeps only its digest.
"""

import hashlib
import os
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from quiesce import Kernel

ROOTS = "knowledge/roots"
_OWNED = "knowledge/owned"
_GATHERED = "knowledge/owned-gathered"


class Owned:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._root = Path(os.path.realpath(kernel.config.root))
        self._keys: set[str] = set()

    async def load(self) -> None:
        if not await self._kernel.get(_GATHERED):  # an earlier release kept them only under each scope
            await self.claim([name async for name in self._roots_of_scopes()])
            await self._kernel.put(_GATHERED, True)
        self._keys = set(await self._kernel.scan(_OWNED))

    async def claim(self, names: Iterable[str]) -> None:
        for name in names:
            await self._kernel.put(self._key(self._real(name)), True)

    async def release(self, names: Iterable[str]) -> None:
        """Give up those of these very paths that no scope has any more."""
        keys = self._keys & {self._key(self._real(name)) for name in names}
        if keys:
            for key in keys - {self._key(self._real(name)) async for name in self._roots_of_scopes()}:
                await self._kernel.delete(key)

    def covers(self, name: str) -> bool:
        if not self._keys:
            return False
        paths = self._real(name), Path(os.path.abspath(self._root / name))  # a link in a scope's folder is its own too
        return any(self._key(above) in self._keys for path in paths for above in (path, *path.parents))

    def _real(self, name: str) -> Path:
        return Path(os.path.realpath(self._root / name))

    def _key(self, path: Path) -> str:
        if path.is_relative_to(self._root):  # so that the project can move
            path = path.relative_to(self._root)
        return f"{_OWNED}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"

    async def _roots_of_scopes(self) -> AsyncIterator[str]:
        after = ""
        while first := await self._kernel.scan("scopes", after=after, limit=1):
            scope = next(iter(first)).split("/")[1]
            for root in (await self._kernel.scan(f"scopes/{scope}/{ROOTS}")).values():
                yield root["path"]
            after = max(f"scopes/{scope}/\U0010ffff", *first)
