"""Shares tools and models between processes. It does nothing unless the driver offers a network."""

from collections.abc import AsyncIterator

from quiesce import Kernel, Plugin, lifespan
from quiesce.contracts.network import Network


@lifespan
async def share_mounts(plugin: Plugin, kernel: Kernel, network: Network | None) -> AsyncIterator[None]:
    if network is None:
        yield
        return
    from ._provider import Provider
    from ._table import Table

    table = Table(plugin, network)
    async with network.watch(table.hear):
        table.mount()
        plugin.spawn(table.run)
        if kernel.role == "worker":
            plugin.spawn(Provider(kernel, network).run)
        yield
