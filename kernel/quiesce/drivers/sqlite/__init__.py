"""The SQLite driver. Any number of processes on one machine may share the file."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

from ..._storage._waking import background
from ..._values._config import Config
from .. import Driver
from ._bus import SqliteBus
from ._database import Database
from ._ledger import SCHEMA, SqliteLedger

__all__ = ["connect"]


@asynccontextmanager
async def connect(config: Config, *, clock: Callable[[], float] = time.time) -> AsyncIterator[Driver]:
    """Open `sqlite:///RELATIVE` or `sqlite:////ABSOLUTE`. `clock` times the leases and wakes."""
    name = config.url.removeprefix("sqlite:///")
    if name in (config.url, "", ":memory:"):
        raise config.error("", 'url must be "sqlite:///relative/file", "sqlite:////absolute/file" or "memory://"')
    path = config.root / Path(name).expanduser()
    async with aclosing(Database(path)) as database, background() as tasks:
        await database.open(SCHEMA)
        bus = SqliteBus(path)
        await tasks.start(bus.run)
        ledger = SqliteLedger(database, clock)
        await ledger.prepare()
        yield Driver(ledger, bus, last_of_each=ledger.last_of_each, snapshot=partial(_take_snapshot, path))


def _take_snapshot(path: Path, scratch: Path) -> AbstractAsyncContextManager[Driver]:
    from ._snapshot import snapshot  # it opens its copy with this driver

    return snapshot(path, scratch)
