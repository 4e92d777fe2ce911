"""Gathers the calls to each model that has `batch` into its provider's batches, over all workers.

Read `_records` first, for what is stored. `_asking` is a turn's side, and `_gathering` every worker's.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import anyio
import msgspec

from quiesce import Config, Kernel, Plugin, Transaction, TurnRecord, hookimpl, provide
from quiesce.contracts.batches import KEYS, BatchApi, Batched, Batcher, BatchSettings
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.usage import Rates
from quiesce.shared.sections import batched_models

from ._keys import CALLS, calls_under, of_session

_GATHERING = "worker", "caller"  # roles
_FIRST_LOOK = 1.0


class _Batcher:
    def __init__(self, plugin: Plugin, kernel: Kernel) -> None:
        self._plugin = plugin
        self._kernel = kernel

    def batched(self, model: str, api: BatchApi, settings: BatchSettings | None) -> Batched:
        from ._asking import BatchedModel

        return BatchedModel(self._kernel, model, api, settings)

    async def gather(
        self, model: str, api: BatchApi, settings: BatchSettings | None, rates: Callable[[], Awaitable[Rates]]
    ) -> None:
        from ._gathering import Gatherer

        if self._kernel.role in _GATHERING:
            await Gatherer(self._kernel, self._plugin, model, api, settings, rates).run()

    async def has_leftovers(self) -> bool:
        if self._kernel.role not in _GATHERING:
            return False
        await anyio.sleep(_FIRST_LOOK)
        return bool(await self._kernel.scan(KEYS, type=msgspec.Raw, limit=1))

    async def has_call(self, keys: Transaction, call: str) -> bool:
        return await keys.get(CALLS + call) is not None

    async def committed(self, call: str) -> Mapping[str, float]:
        from ._records import committed

        return await self._kernel.transact(partial(committed, call))


@provide
def batches(plugin: Plugin, kernel: Kernel, config: Config) -> Batcher:
    @hookimpl
    async def after_edge(session: str, record: TurnRecord) -> None:
        """If its worker dies first, a gatherer finds that the turn has ended."""
        from ._records import forget_turn

        await forget_turn(kernel, session, record.scope, record.id)

    if batched_models(config):
        plugin.mount(after_edge)
    return _Batcher(plugin, kernel)


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    """A batch that is then left with no call is cancelled, and deleted at its provider."""
    collection = of_session(session, scope)
    calls = await calls_under(kernel, collection)
    if calls:
        await cleanup.delete(*(CALLS + call for call in calls))
        await cleanup.drop(collection)
