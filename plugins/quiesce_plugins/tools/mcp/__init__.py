"""The Model Context Protocol, both ways. The SDK is imported only if a server is configured.

As a client: `_servers` holds a `_connection` to each, `_mounting` makes their tools, and `_calling` runs one.
As a server: `_server` offers tools, and `_following` brings a turn's questions and ending to the client.
"""

from collections.abc import AsyncIterator

import anyio

from quiesce import Config, Kernel, Plugin, provide
from quiesce.contracts.logins import Logins
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.tools import Schemas

from ._files import configured
from ._offered import call_offered
from ._servers import Servers
from ._settings import Settings

__all__ = ["Settings", "call_offered"]


@provide
async def mcp_servers(
    plugin: Plugin, kernel: Kernel, config: Config, own: Settings, schemas: Schemas, secrets: Secrets
) -> AsyncIterator[Servers]:
    wanted = configured(own.mcp, config)
    # Not `plugin.spawn`: turns that pinned this version still need their servers after it is replaced.
    async with anyio.create_task_group() as tasks:
        servers = Servers(kernel, config, wanted, own.mcp.key, secrets, tasks)
        if wanted:
            await servers.connect(plugin, schemas)
        yield servers
        await servers.release()
        tasks.cancel_scope.cancel()


@provide
def mcp_logins(servers: Servers) -> Logins:
    return servers.logins
