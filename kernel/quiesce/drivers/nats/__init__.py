"""The NATS driver: the ledger on JetStream, and the bus on core NATS. It needs asyncio and server 2.14.4+."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from ..._storage._runtime import logger
from ..._storage._waking import background
from ..._values._config import Config
from .. import Driver
from .._network import Network
from ._bus import NatsBus
from ._connection import Connection
from ._ledger import NatsLedger, check_stream, stream_config
from ._names import Names
from ._network import NatsNetwork
from ._notices import Notices
from ._outside import NatsOutside
from ._settings import Settings, client_options, servers
from ._snapshot import snapshot
from ._stream import Size, Stream
from ._sweeper import Sweeper

__all__ = ["connect"]


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Driver]:
    """Open `nats://HOST:PORT` or `tls://HOST:PORT`, or several joined by commas, as `[nats]` says."""
    settings = config.parse(config.data.get("nats", {}), Settings, "nats")
    names = Names(settings.namespace)
    size = Size(settings.replicas, settings.max_bytes)
    options = client_options(config, settings)
    connection = Connection(*servers(config), options, settings.timeout, settings.inbox_prefix)
    async with aclosing(connection):
        await connection.open()
        async with background() as tasks:
            tasks.start_soon(connection.run)
            stream = Stream(connection, names.ledger_stream)
            info = await stream.ensure(stream_config(names, size), size)
            check_stream(info)
            size = size._replace(new_replicas=info["config"]["num_replicas"])  # the other streams follow the ledger
            if info.get("cluster", {}).get("name") and size.new_replicas < 3 and not size.replicas:
                message = (
                    "the stream %s is on %d of the cluster's servers. Set replicas in [nats], to 3 if it has three."
                )
                logger.warning(message, stream.name, size.new_replicas)
            sweeper = Sweeper(stream)
            bus = NatsBus(connection, names)
            notices = Notices(tasks, stream, names, bus)
            ledger = NatsLedger(stream, names, sweeper, notices)
            await ledger.gate.wait()  # a large commit whose writer died is finished before anything is read
            tasks.start_soon(sweeper.run)
            services: dict[type, Any] = {Network: NatsNetwork(connection, names, size)}
            outside = NatsOutside(connection, names, size, tasks, bus)
            async with aclosing(ledger.writer):
                yield Driver(
                    ledger,
                    bus,
                    services,
                    outside,
                    applies_updates=True,
                    quiet_for=ledger.quiet_for,
                    last_of_each=ledger.last_of_each,
                    snapshot=partial(snapshot, stream, names, ledger.gate),
                )
