"""The documents in the ledger, and following the files that they came from."""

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

from quiesce import InvalidInput, Kernel
from quiesce.contracts.search import Entry, Shelf
from quiesce.contracts.text_files import read_text, walk
from quiesce.contracts.tools import Viewer

_FORMAT = 1
_FILES, _ROOTS, _CHANGED = "knowledge/files", "knowledge/roots", "knowledge/changed"
_MARKDOWN = (".md", ".markdown", ".mdx")
_SUFFIXES = (*_MARKDOWN, ".txt", ".text", ".rst")
_LARGEST = 3 << 20  # so that a file's passages fit in one of the ledger's values
_FRESH = 1.0
_REST = 30  # times as long as a look took, before the next

_Stamp = tuple[int, int]
_Passage = tuple[int, int, str, str]  # a `Chunk`, as it is stored


class _Root(msgspec.Struct):
    path: str
    host: str  # only this one follows it: another may lack the files, and would take them for deleted


class _File(msgspec.Struct):
    format: int
    path: str
    stamp: _Stamp
    chunks: list[_Passage]


class Report(msgspec.Struct):
    files: int = 0
    passages: int = 0
    changed: int = 0
    removed: int = 0
    problems: list[str] = []


class Library:
    kind = "document"

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._version: str | None = None
        self._files: dict[str, _File] = {}
        self._roots: list[_Root] = []
        self._shelf = Shelf("documents", [])
        self._fresh_until = 0.0
        self._told: set[str] = set()
        self._lock = anyio.Lock(fast_acquire=True)

    async def shelves(self, viewer: Viewer) -> Sequence[Shelf]:
        if time.monotonic() < self._fresh_until and not self._lock.locked():
            return [self._shelf]
        async with self._lock:
            if time.monotonic() >= self._fresh_until:
                await self._load()
                self._fresh_until = time.monotonic() + _FRESH
                for problem in set((await self._follow(lambda done, total: None)).problems) - self._told:
                    self._told.add(problem)
                    logging.getLogger("quiesce").warning("%s", problem)
        return [self._shelf]

    def page(self, entry: Entry, room: int) -> str:
        return str(entry.value)

    async def index(self, paths: Sequence[Path], progress: Callable[[int, int], None]) -> Report:
        """Add files and folders to those that are followed, and read what has changed in all of them."""
        if missing := [path for path in paths if not path.exists()]:
            raise InvalidInput(f"{missing[0]} does not exist")
        async with self._lock:
            for name in map(self._name, paths):
                await self._kernel.put(_key(_ROOTS, name), _Root(name, socket.gethostname()))
            await self._announce()
            return await self._follow(progress)

    async def remove(self, paths: Sequence[Path]) -> Report:
        async with self._lock:
            await self._load()
            names, known = [self._name(path) for path in paths], [root.path for root in self._roots]
            if unknown := [name for name in names if name not in known]:
                raise InvalidInput(f"{unknown[0]} was not indexed. These were: {', '.join(known) or 'none'}")
            for name in names:
                await self._kernel.delete(_key(_ROOTS, name))
            await self._announce()
            return await self._follow(lambda done, total: None)

    def _name(self, path: Path) -> str:
        """Relative to the project where it can be, so that the project can move."""
        path, root = Path(os.path.abspath(path)), self._kernel.config.root
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    async def _announce(self) -> None:
        await self._kernel.put(_CHANGED, os.urandom(8).hex())
        await self._load()

    async def _load(self) -> None:
        if (version := await self._kernel.get(_CHANGED)) == self._version:
            return
        self._roots = [*(await self._kernel.scan(_ROOTS, type=_Root)).values()]
        files = (await self._kernel.scan(_FILES, type=_File)).values()
        if any(file.format > _FORMAT for file in files):
            raise InvalidInput("the documents were indexed by a newer quiesce: upgrade this one")
        self._files = {file.path: file for file in files}
        self._shelf = Shelf("documents", [_entry(file.path, *chunk) for file in files for chunk in file.chunks])
        self._version = version

    async def _follow(self, progress: Callable[[int, int], None]) -> Report:
        report, host = Report(), socket.gethostname()
        if not self._roots and not self._files:
            return report
        stamps = await anyio.to_thread.run_sync(self._look, [r.path for r in self._roots if r.host == host], report)
        others = [self._kernel.config.root / root.path for root in self._roots if root.host != host]
        gone = [
            name
            for name in self._files
            if name not in stamps and not any(map((self._kernel.config.root / name).is_relative_to, others))
        ]
        changed = [name for name in stamps if name not in self._files or self._files[name].stamp != stamps[name]]
        for done, name in enumerate(changed, 1):
            try:
                passages = await anyio.to_thread.run_sync(_read, self._kernel.config.root / name)
                await self._kernel.put(_key(_FILES, name), _File(_FORMAT, name, stamps[name], passages))
                report.changed += 1
            except InvalidInput as error:
                report.problems.append(f"{name}: {error}")
                gone += [name] if name in self._files else []
            progress(done, len(changed))
        for name in gone:
            await self._kernel.delete(_key(_FILES, name))
        if gone or report.changed:
            await self._announce()
        report.files, report.passages, report.removed = len(self._files), len(self._shelf.entries), len(gone)
        return report

    def _look(self, roots: list[str], report: Report) -> dict[str, _Stamp]:
        def failed(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                report.problems.append(f"{error.filename}: it cannot be read: {error.strerror}")

        began, stamps = time.thread_time(), {}
        for path in (path for root in roots for path in _documents(self._kernel.config.root / root, failed)):
            try:
                status = path.stat()
                stamps[self._name(path)] = status.st_mtime_ns, status.st_size
            except OSError as error:
                failed(error)
        self._fresh_until = time.monotonic() + max(_FRESH, (time.thread_time() - began) * _REST)
        return stamps


def _documents(root: Path, failed: Callable[[OSError], None]) -> Iterator[Path]:
    if root.is_file():
        yield root
        return
    for folder, folders, names in walk(root, failed):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES) and name[0] != ".")


def _read(path: Path) -> list[_Passage]:
    from ._chunks import chunks

    return [*chunks(read_text(path, _LARGEST), markdown=path.suffix.lower() in _MARKDOWN)]


def _key(collection: str, name: str) -> str:
    return f"{collection}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"


def _entry(path: str, first: int, last: int, headings: str, text: str) -> Entry:
    return Entry(f"{path}:{first}-{last}", f"{headings or Path(path).stem}\n{text}", text)
