"""A copy of the file as it was at one moment, by SQLite's online backup."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anyio.to_thread

from ..._values._errors import LedgerError
from .. import Driver
from .._copy import copy_at
from ._database import LOCK_PATIENCE
from ._log import connect


@asynccontextmanager
async def snapshot(source: Path, scratch: Path) -> AsyncIterator[Driver]:
    await anyio.to_thread.run_sync(_back_up, source, scratch)
    async with copy_at(scratch) as copy:
        yield copy.driver


def _back_up(source: Path, scratch: Path) -> None:
    """In one step, which is one read transaction. Writers do not wait for it, and cannot make it start over."""
    try:
        with closing(connect(source, LOCK_PATIENCE)) as reader, closing(sqlite3.connect(scratch)) as target:
            reader.backup(target, pages=-1)
    except sqlite3.Error as error:
        raise LedgerError(f"cannot copy {source}: {error}") from None
