"""A backup while workers run, and its restore. A backup is an export of a snapshot that the driver takes."""

import os
import tempfile
from pathlib import Path

import msgspec

from .._kernel import Kernel, core_of
from .._storage._bus import Driver
from .._storage._runtime import Runtime
from .._triggers._router import Router
from .._values._errors import InvalidInput
from ._export import import_file, masters_of, write_export
from ._holding import RestoredSession, review


class Restored(msgspec.Struct, frozen=True):
    """`taken` is when the backup was, in seconds since the epoch. An export does not say."""

    count: int
    taken: float | None
    sessions: list[RestoredSession]


async def backup(kernel: Kernel, path: str | os.PathLike[str]) -> int:
    """Write the ledger to a file as it was at one moment, while workers run. Returns the number of keys and records."""
    runtime = core_of(kernel).runtime
    path = Path(path)
    if runtime.snapshot is None:
        raise InvalidInput("this ledger's driver takes no backup while it runs: stop the workers, and use `export`")
    try:
        scratch = tempfile.TemporaryDirectory(prefix=f"{path.name}.scratch-", dir=path.parent)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    with scratch as folder:
        began = runtime.clock()
        async with runtime.snapshot(Path(folder) / "copy.db") as copy:
            source = Runtime(_opened(copy, runtime), runtime.settings, runtime.clock, runtime.random)
            return await write_export(source, path, masters_of(runtime), taken=began)


def _opened(copy: Driver, runtime: Runtime) -> Driver:
    return runtime.encryption.around_copy(copy) if runtime.encryption else copy


async def restore_backup(kernel: Kernel, path: str | os.PathLike[str], *, hold: bool = False) -> Restored:
    """Fill an empty ledger, of any driver, from a backup or an export, and say which turns could repeat an effect.

    With `hold`, none of those runs until `release_held` or `cancel_held`.
    """
    runtime = core_of(kernel).runtime
    sessions: list[RestoredSession] = []

    async def before_opening() -> None:
        await Router(runtime, None).route_all()  # an event that awaited routing may have been handled since, too
        sessions.extend(await review(runtime, hold=hold))

    count, taken = await import_file(kernel, Path(path), before_opening)
    return Restored(count, taken, sessions)
