"""`prefetch = true`: it learns which reads follow a result, and makes them before the model asks."""

from collections.abc import AsyncIterator

from quiesce import Kernel, Plugin, provide
from quiesce.contracts.model import Prices
from quiesce.contracts.prefetch import Prefetcher

from ._prefetcher import LearningPrefetcher
from ._store import Store


@provide
async def prefetcher(plugin: Plugin, kernel: Kernel, prices: Prices | None) -> AsyncIterator[Prefetcher]:
    store = Store(kernel)
    plugin.spawn(store.keep_saving)
    try:
        yield LearningPrefetcher(store, prices)
    finally:
        await store.save_at_last()
