"""`[[watch]]`: an event for each file that is added, modified or deleted in a folder."""

import hashlib
import logging
import os
from fnmatch import fnmatchcase
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from quiesce import Config, InvalidInput, Kernel, LedgerError, Plugin, check_subject, lifespan, settings
from quiesce.contracts.keys import segment

_Files = dict[str, tuple[int, int]]  # by path within the folder, the time of the last change and the size
_RESCAN_MS = 5000  # for changes that no notice tells of, as on a network drive


class _Watch(msgspec.Struct):
    path: Path
    subject: str
    patterns: list[str] = msgspec.field(default_factory=lambda: ["*"])

    def __post_init__(self) -> None:
        check_subject(self.subject)

    def files(self) -> _Files:
        found = {}
        for folder, inner, names in os.walk(self.path):
            inner[:] = [name for name in inner if not name.startswith(".")]
            for file in (Path(folder, name) for name in names if not name.startswith(".")):
                relative = file.relative_to(self.path).as_posix()
                if any(fnmatchcase(relative, pattern) for pattern in self.patterns):
                    try:
                        found[relative] = (status := file.stat()).st_mtime_ns, status.st_size
                    except OSError:  # removed just now
                        continue
        return found


@settings(top_level=True)
class Settings(msgspec.Struct):
    watch: list[_Watch] = []


@lifespan
async def start(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> None:
    for index, watch in enumerate(own.watch if kernel.role == "worker" else ()):
        if not watch.path.is_dir():
            raise config.error(f"watch[{index}]", f"{watch.path} is not a folder")
        plugin.spawn(_follow, kernel, watch, await anyio.to_thread.run_sync(watch.files))


async def _follow(kernel: Kernel, watch: _Watch, known: _Files) -> None:
    import watchfiles

    async for _ in watchfiles.awatch(watch.path, rust_timeout=_RESCAN_MS, yield_on_timeout=True):
        now = await anyio.to_thread.run_sync(watch.files)
        for name in sorted(name for name in {*known, *now} if known.get(name) != now.get(name)):
            try:
                await _report(kernel, watch, name, known.get(name), now.get(name))
            except InvalidInput as error:
                logging.getLogger("quiesce").warning("no event for the file %a: %s", name, error)
            except LedgerError as error:
                logging.getLogger("quiesce").warning("the change to %a will be tried again: %s", name, error)
                continue
            known.update({name: now[name]}) if name in now else known.pop(name)


async def _report(
    kernel: Kernel, watch: _Watch, name: str, before: tuple[int, int] | None, now: tuple[int, int] | None
) -> None:
    """A worker may have missed a step that another saw, so the ledger says what was last reported."""
    key = f"watch/{segment(watch.subject)}/{segment(name)}"
    existed, last = await kernel.get(key, (before is not None, before), type=tuple[bool, tuple[int, int]])
    if now is None and not existed and before and before <= last:
        return
    change, state = "deleted" if now is None else "modified" if existed else "added", now or max(last, before or last)
    # Workers that share the folder give the same change the same id.
    id = hashlib.sha256(ascii((key, now is None, state)).encode()).hexdigest()[:20]
    await kernel.emit(f"{watch.subject}.{change}", {"path": str(watch.path / name), "name": name}, id=id)
    await kernel.put(key, (now is not None, state))
