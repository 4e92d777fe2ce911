"""Every worker's side, for one model: find what is due, and do it. No worker leads, so any of them may die."""

import logging
import math
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio

from quiesce import CallError, Kernel, LedgerError, Plugin
from quiesce.contracts.batches import BatchApi, BatchSettings, Declined
from quiesce.contracts.usage import Rates
from quiesce.lowlevel import lease_length

from ._following import Follower
from ._records import NO_LONGER_BATCHED, Batch, Item, Outcome
from ._stored import Stored, ended
from ._submitting import Submitter, forget_if_ended

logger = logging.getLogger("quiesce")

_SHORTEST_TICK = 0.02
_LONGEST_TICK = 5.0
_FIRST_TICK = 1.0
_TIME_TO_LEAVE = 3.0
_POLLS_A_SWEEP = 10
_TIME_TO_CANCEL = 600.0  # seconds that a provider may take to end a batch
_SHARE_TO_CANCEL = 0.1  # of a deadline that is too short for that


class Gatherer:
    def __init__(
        self,
        kernel: Kernel,
        plugin: Plugin,
        model: str,
        api: BatchApi,
        settings: BatchSettings | None,
        rates: Callable[[], Awaitable[Rates]],
    ) -> None:
        self._only_finishes = settings is None
        settings = settings or BatchSettings()
        self._kernel = kernel
        self._plugin = plugin
        self._model = model
        self._rates = rates
        self._settings = settings
        self._lease = lease_length(kernel)
        self._stored = Stored(kernel, model)
        self._submitter = Submitter(kernel, self._stored, api, self._lease)
        # A submission may take a while to show in the provider's list, or its worker may only have stalled.
        patience = max(3 * settings.poll, 2 * self._lease)
        self._follower = Follower(kernel, self._stored, api, self._submitter, patience)
        self._swept_at = -math.inf
        self._submitted_at = -math.inf
        self._has_work = False

    async def run(self) -> None:
        shortest = min(self._settings.gather or math.inf, self._settings.poll)
        tick = min(max(shortest / 2, _SHORTEST_TICK), _LONGEST_TICK)
        await anyio.sleep(min(tick, _FIRST_TICK))
        try:
            while True:
                try:
                    await self._round()
                    if self._only_finishes and not self._has_work:
                        return
                except LedgerError as error:
                    logger.warning('the batches of model "%s" cannot be looked up: %s', self._model, error)
                await anyio.sleep(tick)
        except anyio.get_cancelled_exc_class():
            if self._has_work:
                with anyio.move_on_after(_TIME_TO_LEAVE, shield=True), suppress(LedgerError):
                    await self._leave()
            raise

    async def _leave(self) -> None:
        """Cancel or delete the batches that nobody waits for. After `quiesce run`, there may be no worker to do it."""
        waiting = [item for item in await self._stored.items() if not item.is_settled]
        for batch in await self._stored.batches():
            if batch.id and not await self._is_awaited(batch, waiting):
                await self._reporting(self._follower.look(batch, is_wanted=False, others=()))

    async def _is_awaited(self, batch: Batch, waiting: list[Item]) -> bool:
        for item in waiting:
            if item.id in batch.members and not await forget_if_ended(self._kernel, item):
                return True
        return False

    async def _round(self) -> None:
        batches = await self._stored.batches()
        items = await self._stored.items()
        self._has_work = bool(batches or items)
        waiting = {item.id: item for item in items if not item.is_settled}
        for batch in batches:
            if self._is_due(batch) and (taken := await self._stored.change(batch.name, self._is_due)):
                await self._reporting(self._follow(taken, batches))
        gathered = {id for batch in batches for id in batch.members}
        free = [item for id, item in waiting.items() if id not in gathered and not self._is_nearly_late(item)]
        if self._only_finishes:
            await self._send_live(free)
        else:
            await self._submit(sorted(free, key=lambda item: item.since))
        polls = 1 if self._only_finishes else _POLLS_A_SWEEP  # with no "batch", no hook tidies after a turn
        if anyio.current_time() > self._swept_at + polls * self._settings.poll:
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

    async def _send_live(self, free: list[Item]) -> None:
        """They are claimed first, since a worker that still has `batch` may be about to submit them."""
        batch = free and await self._stored.claim(uuid.uuid4().hex[:16], free[: self._submitter.most_requests], {})
        if batch:
            going_live = partial(ended, Outcome(goes_live=NO_LONGER_BATCHED))
            await self._stored.settle(batch, dict.fromkeys(batch.members, going_live))
            await self._stored.remove(batch)

    async def _submit(self, free: list[Item]) -> None:
        while free:
            most = self._submitter.most_requests
            if len(free) < most and abs(self._kernel.clock() - free[0].since) < self._settings.gather:
                return
            if self._submitter.is_throttled and anyio.current_time() < self._submitted_at + self._settings.poll:
                return  # or else a full queue would be sent ever more batches, and ever smaller ones
            self._submitted_at = anyio.current_time()
            batch = await self._stored.claim(uuid.uuid4().hex[:16], free[:most], await self._rates())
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
