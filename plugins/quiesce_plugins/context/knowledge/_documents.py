"""The documents in the ledger of one scope, or of everyone, and following the files that they came from."""

import hashlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from quiesce import InvalidInput, Kernel, Plugin
from quiesce.contracts.keys import scope_prefix
from quiesce.contracts.search import Entry, Shelf
from quiesce.shared.text_files import walk

from ._formats import Passage, can_convert, is_converted, passages, why_skipped
from ._owned import ROOTS, Owned

_FORMAT = 1
_FILES = "knowledge/files"
_CHANGED = "knowledge/changed"
_IS_OWNED = "it was indexed with --scope, so it is not for everyone"
_SCOPED = "knowledge/scoped"
_FRESH = 1.0
_REST = 30  # times as long as a look took, before the next

_Stamp = tuple[int, int]


class _Root(msgspec.Struct):
    path: str
    host: str  # only this one follows it: another may lack the files, and would take them for deleted


class _File(msgspec.Struct):
    format: int
    path: str
    stamp: _Stamp
    chunks: list[Passage]
    converted: bool = False


class Report(msgspec.Struct):
    files: int = 0
    passages: int = 0
    changed: int = 0
    removed: int = 0
    problems: list[str] = []
    skipped: dict[str, str] = {}


class Documents:
    def __init__(self, kernel: Kernel, plugin: Plugin, scope: str | None) -> None:
        self.scopes_have_some = False  # until one does, a scope's turn need not look for its own
        self._kernel = kernel
        self._plugin = plugin
        self._scope = scope
        self._prefix = scope_prefix(scope)
        self._version: str | None = None
        self._files: dict[str, _File] = {}
        self._roots: list[_Root] = []
        self._owned = Owned(kernel)  # stays empty for a scope's own documents
        self._shelf = Shelf("documents", [], scope)
        self._unreadable: dict[str, tuple[_Stamp, str]] = {}
        self._converting = False
        self._fresh_until = 0.0
        self._told: set[str] = set()
        self._lock = anyio.Lock(fast_acquire=True)

    async def shelf(self) -> Shelf:
        # A scope may have been erased, so its documents are never served from memory alone.
        if self._scope is None and time.monotonic() < self._fresh_until and not self._lock.locked():
            return self._shelf
        async with self._lock:
            if self._scope is not None or time.monotonic() >= self._fresh_until:
                await self._load()
            if time.monotonic() >= self._fresh_until:
                self._fresh_until = time.monotonic() + _FRESH
                for problem in set((await self._follow(None)).problems) - self._told:
                    self._told.add(problem)
                    logging.getLogger("quiesce").warning("%s", problem)
        return self._shelf

    async def leave_out(self, paths: Sequence[Path]) -> None:
        """A scope is about to index these."""
        _check_exist(paths)
        async with self._lock:
            await self._owned.claim(map(self._name, paths))
            await self._kernel.put(_SCOPED, True)
            await self._announce()
            for name in filter(self._owned.covers, self._files):
                await self._kernel.delete(self._key(_FILES, name))
            await self._announce()

    async def index(self, paths: Sequence[Path], progress: Callable[[int, int], None]) -> Report:
        """Add files and folders to those that are followed, and read what has changed in all of them."""
        _check_exist(paths)
        async with self._lock:
            await self._load()
            await self._owned.release(map(self._name, paths))
            for name in map(self._name, paths):
                await self._kernel.put(self._key(ROOTS, name), _Root(name, socket.gethostname()))
            await self._announce()
            return await self._follow(progress)

    async def remove(self, paths: Sequence[Path]) -> Report:
        async with self._lock:
            await self._load()
            names = [self._name(path) for path in paths]
            known = [root.path for root in self._roots]
            unknown = [name for name in names if name not in known]
            if unknown:
                raise InvalidInput(f"{unknown[0]} was not indexed. These were: {', '.join(known) or 'none'}")
            for name in names:
                await self._kernel.delete(self._key(ROOTS, name))
            await self._announce()
            return await self._follow(lambda done, total: None)

    def _name(self, path: Path) -> str:
        """Relative to the project where it can be, so that the project can move."""
        path = Path(os.path.abspath(path))
        root = self._kernel.config.root
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    async def _announce(self) -> None:
        await self._kernel.put(self._prefix + _CHANGED, os.urandom(8).hex())
        await self._load()

    async def _load(self) -> None:
        version = await self._kernel.get(self._prefix + _CHANGED)
        if version == self._version:
            return
        self._roots = [*(await self._kernel.scan(self._prefix + ROOTS, type=_Root)).values()]
        files = (await self._kernel.scan(self._prefix + _FILES, type=_File)).values()
        if any(file.format > _FORMAT for file in files):
            raise InvalidInput("the documents were indexed by a newer quiesce: upgrade this one")
        self._files = {file.path: file for file in files}
        self.scopes_have_some = self._scope is None and await self._kernel.get(_SCOPED, False)
        if self.scopes_have_some:
            await self._owned.load()
        entries = [entry for file in files if not self._owned.covers(file.path) for entry in _entries(file)]
        self._shelf = Shelf("documents", entries, self._scope, large=True)
        self._version = version

    async def _follow(self, progress: Callable[[int, int], None] | None) -> Report:
        """Without `progress` a turn is waiting, so the files that are slow to read are left to the background."""
        report = Report()
        host = socket.gethostname()
        if not self._roots and not self._files:
            return report
        stamps = await anyio.to_thread.run_sync(self._look, [r.path for r in self._roots if r.host == host], report)
        others = [self._kernel.config.root / root.path for root in self._roots if root.host != host]
        elsewhere = {n for n in self._files if any(map((self._kernel.config.root / n).is_relative_to, others))}
        changed = {name: stamp for name, stamp in stamps.items() if self._has_changed(name, stamp)}
        slow = {} if progress else {name: stamp for name, stamp in changed.items() if is_converted(Path(name))}
        for done, name in enumerate((name for name in changed if name not in slow), 1):
            file = await self._read(name, changed[name])
            if file:
                await self._kernel.put(self._key(_FILES, name), file)
                report.changed += 1
            if progress:
                progress(done, len(changed))
        unreadable = {name: why for name, (stamp, why) in self._unreadable.items() if stamps.get(name) == stamp}
        report.problems += [f"{name}: {why}" for name, why in unreadable.items()]
        unread = {name for name in report.skipped if is_converted(Path(name))}  # another process may have the extra
        kept = stamps.keys() | elsewhere | unread
        gone = [name for name in self._files if name not in kept or name in unreadable or self._owned.covers(name)]
        for name in gone:
            await self._kernel.delete(self._key(_FILES, name))
        if gone or report.changed:
            await self._announce()
        slow = {name: slow[name] for name in slow.keys() - unreadable.keys()}
        if slow and not self._converting:
            self._converting = True
            self._plugin.spawn(self._convert, slow)
        report.files, report.passages, report.removed = len(self._files), len(self._shelf.entries), len(gone)
        return report

    def _has_changed(self, name: str, stamp: _Stamp) -> bool:
        file = self._files.get(name)
        if not file:
            return True
        return file.stamp != stamp or (is_converted(Path(name)) and not file.converted and can_convert())

    async def _read(self, name: str, stamp: _Stamp) -> _File | None:
        path = self._kernel.config.root / name
        if is_converted(path) and name in self._unreadable and self._unreadable[name][0] == stamp:
            return None
        try:
            found = await anyio.to_thread.run_sync(passages, path, abandon_on_cancel=True)
        except InvalidInput as error:
            self._unreadable[name] = stamp, str(error)
            return None
        self._unreadable.pop(name, None)
        return _File(_FORMAT, name, stamp, found, is_converted(path))

    async def _convert(self, stamps: dict[str, _Stamp]) -> None:
        try:
            for name, stamp in stamps.items():
                file = await self._read(name, stamp)
                root = self._kernel.config.root
                async with self._lock:
                    await self._load()  # it may have been taken out meanwhile, or its scope erased
                    if file and any((root / name).is_relative_to(root / each.path) for each in self._roots):
                        await self._kernel.put(self._key(_FILES, name), file)
                        await self._announce()
        finally:
            self._converting = False

    def _look(self, roots: list[str], report: Report) -> dict[str, _Stamp]:
        def failed(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                report.problems.append(f"{error.filename}: it cannot be read: {error.strerror}")

        began = time.thread_time()
        stamps = {}
        for path, why in (each for root in roots for each in _files_in(self._kernel.config.root / root, failed)):
            if self._owned.covers(self._name(path)):
                why = _IS_OWNED
            if why:
                report.skipped[self._name(path)] = why
                continue
            try:
                status = path.stat()
                stamps[self._name(path)] = status.st_mtime_ns, status.st_size
            except OSError as error:
                failed(error)
        report.skipped = {name: why for name, why in report.skipped.items() if name not in stamps}
        self._fresh_until = time.monotonic() + max(_FRESH, (time.thread_time() - began) * _REST)
        return stamps

    def _key(self, collection: str, name: str) -> str:
        return f"{self._prefix}{collection}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"


def _check_exist(paths: Sequence[Path]) -> None:
    missing = [path for path in paths if not path.exists()]
    if missing:
        raise InvalidInput(f"{missing[0]} does not exist")


def _files_in(root: Path, failed: Callable[[OSError], None]) -> Iterator[tuple[Path, str | None]]:
    """Each with the reason to skip it, if there is one."""
    if root.is_file():
        yield root, None
        return
    for folder, folders, names in walk(root, failed):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = [Path(folder, name) for name in names if name[0] != "."]
        yield from ((path, why_skipped(path)) for path in paths)


def _entries(file: _File) -> Iterator[Entry]:
    for number, (first, last, headings, text) in enumerate(file.chunks, 1):
        place = f"{first}-{last}"
        if file.converted:  # its lines are not ones that a reader could find
            place = f"page {first}" if first else headings.rpartition(" > ")[2] or f"part {number}"
        yield Entry(f"{file.path}:{place}", f"{headings or Path(file.path).stem}\n{text}", text)
