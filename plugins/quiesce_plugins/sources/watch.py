"""`[[watch]]`: an event for each file that is added, modified or deleted in a folder."""

import hashlib
import logging
import os
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from quiesce import Config, InvalidInput, Kernel, LedgerError, Plugin, Transaction, check_subject, lifespan, settings
from quiesce.contracts.keys import segment

_Stamp = tuple[int, int]  # the time of the last change, and the size
_Files = dict[str, _Stamp]  # by path within the folder
_CATCHING_UP = 5.0  # seconds of start-up. The rest is reported in the background.
_PAGE = 500
_RESCAN_MS = 5000  # for changes that no notice tells of, as on a network drive


class _Watch(msgspec.Struct):
    path: Path
    subject: str
    patterns: list[str] = msgspec.field(default_factory=lambda: ["*"])

    def __post_init__(self) -> None:
        check_subject(self.subject)

    def matches(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def files(self) -> _Files:
        found = {}
        for folder, inner, names in os.walk(self.path):
            inner[:] = [name for name in inner if not name.startswith(".")]
            for file in (Path(folder, name) for name in names if not name.startswith(".")):
                relative = file.relative_to(self.path).as_posix()
                if self.matches(relative):
                    try:
                        found[relative] = (status := file.stat()).st_mtime_ns, status.st_size
                    except OSError:  # removed just now
                        continue
        return found


@settings(top_level=True)
class Settings(msgspec.Struct):
    watch: list[_Watch] = []


class _Seen(msgspec.Struct):
    """What the ledger keeps of a file: how it was when it was last reported, or when the watch began."""

    name: str
    exists: bool
    stamp: _Stamp
    folder: int  # the folder's inode


@lifespan
async def start(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> None:
    for index, watch in enumerate(own.watch if kernel.role == "worker" else ()):
        if not watch.path.is_dir():
            raise config.error(f"watch[{index}]", f"{watch.path} is not a folder")
        follower = _Follower(kernel, watch)
        await follower.recall()
        with anyio.move_on_after(_CATCHING_UP):  # here, so that `serve --until-idle` handles them
            await follower.look()
        plugin.spawn(follower.follow)


class _Follower:
    def __init__(self, kernel: Kernel, watch: _Watch) -> None:
        self._kernel = kernel
        self._watch = watch
        self._known: _Files = {}
        self._folder = watch.path.stat().st_ino
        path = watch.path
        if path.is_relative_to(kernel.config.root):  # so that the project can move
            path = path.relative_to(kernel.config.root)
        self._key = f"watch/{segment(watch.subject)}/folders/{segment(path.as_posix())}"

    async def recall(self) -> None:
        """Start from what was last reported. Files that were there before their pattern was watched are no news."""
        patterns = await self._kernel.get(self._key, [], type=list[str])
        if not set(self._watch.patterns) <= set(patterns):
            await self._note_files_outside(patterns)
            await self._kernel.put(self._key, sorted({*patterns, *self._watch.patterns}))
        for seen in (await self._kernel.scan(self._key, type=_Seen)).values():
            # Another machine may have a folder of its own at this path, whose files have not been deleted.
            is_ours = seen.folder == self._folder or (self._watch.path / seen.name).exists()
            if seen.exists and is_ours and self._watch.matches(seen.name):
                self._known[seen.name] = seen.stamp

    async def _note_files_outside(self, patterns: list[str]) -> None:
        earlier = msgspec.structs.replace(self._watch, patterns=patterns)
        files = await anyio.to_thread.run_sync(self._watch.files)
        names = [name for name in files if not earlier.matches(name)]

        async def note(page: list[str], keys: Transaction) -> None:
            for name in page:
                with suppress(InvalidInput):  # `look` says what is wrong with its name
                    keys.put(self._key_of(name), _Seen(name, True, files[name], self._folder))

        for first in range(0, len(names), _PAGE):
            await self._kernel.transact(partial(note, names[first : first + _PAGE]))

    async def follow(self) -> None:
        import watchfiles

        async for _ in watchfiles.awatch(self._watch.path, rust_timeout=_RESCAN_MS, yield_on_timeout=True):
            await self.look()

    async def look(self) -> None:
        known = self._known
        now = await anyio.to_thread.run_sync(self._watch.files)
        for name in sorted(name for name in {*known, *now} if known.get(name) != now.get(name)):
            try:
                await self._report(name, known.get(name), now.get(name))
            except InvalidInput as error:
                logging.getLogger("quiesce").warning("no event for the file %a: %s", name, error)
            except LedgerError as error:
                logging.getLogger("quiesce").warning("the change to %a will be tried again: %s", name, error)
                continue
            if name in now:
                known[name] = now[name]
            else:
                del known[name]

    async def _report(self, name: str, before: _Stamp | None, now: _Stamp | None) -> None:
        """A worker may have missed a step that another saw, so the ledger says what was last reported."""
        seen = await self._kernel.get(self._key_of(name), type=_Seen)
        if now is not None:
            if seen and seen.exists and seen.stamp == now:
                return
            change = "modified" if seen and seen.exists else "added"
            stamp = now
        else:
            assert before is not None
            if seen and not seen.exists and before <= seen.stamp:
                return
            change = "deleted"
            stamp = max(before, seen.stamp) if seen else before
        # Workers that share the folder give the same change the same id.
        what = f"watch/{segment(self._watch.subject)}/{segment(name)}", now is None, stamp
        id = hashlib.sha256(ascii(what).encode()).hexdigest()[:20]
        data = {"path": str(self._watch.path / name), "name": name}
        await self._kernel.emit(f"{self._watch.subject}.{change}", data, id=id)
        await self._kernel.put(self._key_of(name), _Seen(name, now is not None, stamp, self._folder))

    def _key_of(self, name: str) -> str:
        return f"{self._key}/{segment(name)}"
