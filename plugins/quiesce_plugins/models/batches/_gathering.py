"""Every worker's side, for one model: find what is due, and do it. No worker leads, so any of them may die."""

import logging
import math
import uuid
from collections.abc import Awaitable

import anyio

from quiesce import CallError, Kernel, LedgerError, Plugin
from quiesce.contracts.batches import BatchApi, BatchSettings, Declined

from ._following import Follower
from ._records import Batch, Item
from ._stored import Stored
from ._submitting import Submitter, forget_if_ended

logger = logging.getLogger("quiesce")

_SHORTEST_TICK = 0.02
_LONGEST_TICK = 5.0
_POLLS_A_SWEEP = 10
_TIME_TO_CANCEL = 600.0  # seconds that a provider may take to end a batch
_SHARE_TO_CANCEL = 0.1  # of a deadline that is too short for that


class Gatherer:
    def __init__(self, kernel: Kernel, plugin: Plugin, model: str, api: BatchApi, settings: BatchSettings) -> None:
        self._kernel = kernel
        self._plugin = plugin
        self._model = model
        self._settings = settings
        self._lease: float = kernel.config.data.get("worker", {}).get("lease", 5.0)
        self._stored = Stored(kernel, model)
        self._submitter = Submitter(kernel, self._stored, api, self._lease)
        # A submission may take a while to show in the provider's list, or its worker may only have stalled.
        patience = max(3 * settings.poll, 2 * self._lease)
        self._follower = Follower(kernel, self._stored, api, self._submitter, patience)
        self._swept_at = -math.inf
        self._submitted_at = -math.inf

    async def run(self) -> None:
        shortest = min(self._settings.gather or math.inf, self._settings.poll)
        tick = min(max(shortest / 2, _SHORTEST_TICK), _LONGEST_TICK)
        while True:
            await anyio.sleep(tick)
            try:
                await self._round()
            except LedgerError as error:
                logger.warning('the batches of model "%s" cannot be looked up: %s', self._model, error)

    async def _round(self) -> None:
        batches = await self._stored.batches()
        items = await self._stored.items()
        waiting = {item.id: item for item in items if not item.is_settled}
        for batch in batches:
            if self._is_due(batch) and (taken := await self._stored.change(batch.name, self._is_due)):
                await self._reporting(self._follow(taken, batches))
        gathered = {id for batch in batches for id in batch.members}
        free = [item for id, item in waiting.items() if id not in gathered and not self._is_nearly_late(item)]
        await self._submit(sorted(free, key=lambda item: item.since))
        if anyio.current_time() > self._swept_at + _POLLS_A_SWEEP * self._settings.poll:
            for item in items:
                await forget_if_ended(self._kernel, item)
            self._swept_at = anyio.current_time()

    def _is_due(self, batch: Batch) -> bool:
        """So that the workers share the polling. If the clock has been set back, it is due."""
        pause = self._lease if batch.is_attended else self._settings.poll
        return abs(self._kernel.clock() - batch.looked_at) >= pause

    def _is_nearly_late(self, item: Item) -> bool:
        """Its batch is then cancelled, so that a reply which is ready comes in time, and is not paid for twice."""
        margin = min(_TIME_TO_CANCEL, _SHARE_TO_CANCEL * (item.deadline - item.since))
        return self._kernel.clock() >= item.deadline - margin

    async def _follow(self, batch: Batch, batches: list[Batch]) -> None:
        waiting = await self._stored.waiting_in(batch)
        is_wanted = bool(waiting) and not any(map(self._is_nearly_late, waiting))
        await self._follower.look(batch, is_wanted=is_wanted, others={each.id for each in batches if each.id})

    async def _submit(self, free: list[Item]) -> None:
        while free:
            most = self._submitter.most_requests
            if len(free) < most and abs(self._kernel.clock() - free[0].since) < self._settings.gather:
                return
            if self._submitter.is_throttled and anyio.current_time() < self._submitted_at + self._settings.poll:
                return  # or else a full queue would be sent ever more batches, and ever smaller ones
            self._submitted_at = anyio.current_time()
            batch = await self._stored.claim(uuid.uuid4().hex[:16], free[:most])
            if batch is None or not await self._reporting(self._submitter.submit(batch)):
                return
            free = free[most:]

    async def _reporting(self, work: Awaitable[None]) -> bool:
        """One batch's trouble must not hold up the others. Its record stays, so it is tried again."""
        trouble = None
        try:
            await work
        except LedgerError:
            raise
        except (CallError, Declined) as error:
            trouble = str(error)
        except Exception as error:  # such as a download that was cut, or an answer that makes no sense
            trouble = f"{type(error).__name__}: {error}"
        await self._plugin.report(f'the batches of model "{self._model}"', trouble)
        return trouble is None
