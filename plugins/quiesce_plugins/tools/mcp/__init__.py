"""The Model Context Protocol, both ways. The SDK is imported only if a server is configured."""

import importlib
from collections.abc import AsyncIterator

import anyio
import anyio.to_thread

from quiesce import Config, Plugin, lifespan
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.tools import Schemas

from ._offered import call_offered
from ._settings import Settings, servers

__all__ = ["Settings", "call_offered"]


@lifespan
async def connect(
    plugin: Plugin, config: Config, own: Settings, schemas: Schemas, secrets: Secrets
) -> AsyncIterator[None]:
    if not (wanted := servers(own.mcp, config)):
        yield
        return
    await anyio.to_thread.run_sync(importlib.import_module, "mcp")  # leases must be renewed meanwhile
    from ._connection import Connection
    from ._mounting import Mounter

    connections = [Connection(name, server, config.root, secrets) for name, server in wanted.items()]
    mounter = Mounter(plugin, schemas, connections)
    # Not `plugin.spawn`: turns that pinned this version still need their servers after it is replaced.
    async with anyio.create_task_group() as tasks:
        for connection in connections:
            tasks.start_soon(connection.keep, mounter.remount)
        for connection in connections:
            await connection.tried.wait()
        yield
        tasks.cancel_scope.cancel()
