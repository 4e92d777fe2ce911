"""The worker."""

import logging
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import anyio
import anyio.abc
import typer

from .. import Kernel, QuiesceError, TurnRecord, hookimpl
from .._kernel import core_of
from .._storage._runtime import logger
from .._storage._waking import background
from ._command import ConfigOption, open_kernel, synchronous
from ._json_log import log_json_lines


@hookimpl
def after_edge(session: str, record: TurnRecord) -> None:
    fields = {"session": session, "turn": record.id, "handler": record.handler, "status": record.status}
    words = session, record.number, record.handler, record.status
    logger.info('session "%s": turn %d (%s) %s', *words, extra={"fields": fields})


@synchronous
async def serve(
    watch: Annotated[bool, typer.Option("--watch", help="Reload plugins and config when they change.")] = False,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit once no event is unfinished.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only problems.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")] = False,
    config: ConfigOption = None,
) -> None:
    """Run a worker. SIGINT or SIGTERM drains it; a second one leaves running turns to resume later."""
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    if as_json:
        log_json_lines(logger.level)
    reporter = [] if quiet else [SimpleNamespace(__name__="serve-log", after_edge=after_edge)]
    stop = anyio.Event()
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with open_kernel(config, role="worker", plugins=reporter) as kernel, background() as tasks:
            tasks.start_soon(_stop_on_signal, kernel, signals, stop)
            if watch:
                await tasks.start(_reload_on_change, kernel)
            if until_idle:
                tasks.start_soon(_stop_when_idle, kernel, stop)
            logger.info("serving")
            await stop.wait()
            await kernel.drain()


async def _stop_on_signal(kernel: Kernel, signals: AsyncIterator[signal.Signals], stop: anyio.Event) -> None:
    await anext(signals)
    logger.info("draining")
    stop.set()
    await anext(signals)
    await kernel.drain(timeout=0)


async def _stop_when_idle(kernel: Kernel, stop: anyio.Event) -> None:
    await kernel.idle()
    stop.set()


async def _reload_on_change(kernel: Kernel, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    import watchfiles

    seen = _modified(kernel)
    task_status.started()
    failed: set[Path] = set()  # a change is all or nothing, so these are tried again with the next one
    while True:
        # Folders, since editors save by replacing a file. Notices only say when to look; the timeout covers a gap.
        folders = _folders(kernel)
        async for _ in watchfiles.awatch(*folders, recursive=False, rust_timeout=1000, yield_on_timeout=True):
            before = seen
            seen = _modified(kernel)
            changed = {path for path in {*before, *seen} if before.get(path) != seen.get(path)}
            if changed:
                try:
                    await kernel.refresh(changed | failed)
                    logger.info("reloaded %s", ", ".join(sorted(path.name for path in changed)))
                    failed = set()
                except QuiesceError as error:
                    logger.error("%s", error)
                    failed |= changed
                seen = _modified(kernel) | seen
            if _folders(kernel) != folders:
                break


def _files(kernel: Kernel) -> list[Path]:
    paths = core_of(kernel).roster.watched_paths()
    return [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]


def _folders(kernel: Kernel) -> set[Path]:
    return {kernel.config.root, *(file.parent for file in _files(kernel))}


def _modified(kernel: Kernel) -> dict[Path, tuple[int, int]]:
    found = {}
    for file in _files(kernel):
        try:
            status = file.stat()
        except OSError:  # removed just now
            continue
        found[file] = status.st_mtime_ns, status.st_size
    return found
