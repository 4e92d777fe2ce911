"""Joining the models to the plugin `batches`. One that has no `batch` needs it only for what an earlier config left."""

from functools import cache

from quiesce import Plugin
from quiesce.contracts.batches import Batcher, BatchingModel

from ._routing import Lane


def offer_batches(plugin: Plugin, batcher: Batcher, lanes: list[Lane]) -> None:
    joined = [_Joined(batcher, lane, lane.model) for lane in lanes if isinstance(lane.model, BatchingModel)]
    without_batch = [each for each in joined if each.lane.policy.batching is None]

    async def finish_leftovers() -> None:
        if await batcher.has_leftovers():
            for each in without_batch:
                plugin.spawn(each.gather)

    for each in joined:
        if each not in without_batch:
            each.api()  # so that a backend's refusal of batches shows at loading
            plugin.spawn(each.gather)
    if without_batch:
        plugin.spawn(finish_leftovers)


class _Joined:
    """Nothing is imported or built until it is needed."""

    def __init__(self, batcher: Batcher, lane: Lane, model: BatchingModel) -> None:
        self.lane = lane
        self.api = cache(model.batches)
        self._batcher = batcher
        lane.batched = cache(lambda: batcher.batched(lane.name, self.api(), lane.policy.batching))

    async def gather(self) -> None:
        await self._batcher.gather(self.lane.name, self.api(), self.lane.policy.batching, self.lane.rates)
