"""The PostgreSQL driver. It needs asyncio, the extra `postgres`, and server 14 or later."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.util import find_spec

import anyio

from ..._storage._waking import background
from ..._values._config import Config
from .. import Driver

__all__ = ["connect"]


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Driver]:
    """Open `postgresql://USER:PASSWORD@HOST:PORT/DATABASE`, as `[postgres]` says. libpq reads the URL."""
    if not (find_spec("psycopg") and find_spec("psycopg_pool")):
        raise config.error("", "a PostgreSQL url needs an extra: pip install 'quiesce[postgres]'")
    from ._app import PostgresApp
    from ._bus import PostgresBus
    from ._ledger import PostgresLedger
    from ._link import Link
    from ._schema import prepare
    from ._settings import Server, Settings
    from ._snapshot import snapshot

    settings = config.parse(config.data.get("postgres", {}), Settings, "postgres")
    url = config.data["url"]
    server = Server(config, url, "url", settings.timeout)
    listen_url = settings.listen_url or ""
    is_listening_elsewhere = config.parse(listen_url, str, "postgres.listen_url")
    bus_server = Server(config, listen_url if is_listening_elsewhere else url, "listen_url", settings.timeout)
    schema = f'"{settings.schema}"'
    link = Link(server)
    closing = AsyncExitStack()
    closing.callback(link.close)
    try:
        await link.open()
        app = PostgresApp(server, schema, await prepare(link, settings.schema))
        closing.callback(app.close)
        ledger = PostgresLedger(server, schema, link)
        closing.push_async_callback(ledger.aclose)
        bus = PostgresBus(bus_server, schema)
        async with background() as tasks:
            await tasks.start(bus.run)
            yield Driver(ledger, bus, app_database=app, snapshot=partial(snapshot, server, schema))
    finally:
        with anyio.CancelScope(shield=True):
            await closing.aclose()
