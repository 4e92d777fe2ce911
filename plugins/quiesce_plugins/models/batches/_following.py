"""Taking a batch on from whatever stage it is in, until its results are stored and its record can go."""

import json
import logging
from collections.abc import Collection
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from quiesce import CallError, Kernel
from quiesce.contracts.batches import BatchApi, BatchFailed, Declined, NoSuchBatch, Undecided

from ._records import Batch, Failure
from ._stored import PAGE, Settling, Stored, answered, failed, failure_of
from ._submitting import Submitter

logger = logging.getLogger("quiesce")

_PAGE_BYTES = 1 << 20
_GIVEN_UP_AFTER = 31 * 86400.0  # seconds, which no deadline outlasts
_EXPIRED = Failure("its batch ended before it was run", "timeout", retry=True)
_NO_RESULT = Failure("its batch has no result for it", CallError.code, retry=True)
_LOST = Failure("the provider no longer has its batch", CallError.code, retry=True)


class Follower:
    def __init__(self, kernel: Kernel, stored: Stored, api: BatchApi, submitter: Submitter, patience: float) -> None:
        self._kernel = kernel
        self._stored = stored
        self._api = api
        self._submitter = submitter
        self._patience = patience

    async def look(self, batch: Batch, *, is_wanted: bool, others: Collection[str]) -> None:
        """`others` are the ids of the batches that are known."""
        if batch.stage == "claimed" or (not is_wanted and self._kernel.clock() > batch.since + _GIVEN_UP_AFTER):
            await self._stored.remove(batch)
        elif batch.stage == "refused":
            await self._close_unstarted(batch)
        elif batch.id is None:
            await self._find(batch, others)
        else:
            try:
                await self._poll(batch, batch.id, is_wanted)
            except NoSuchBatch:
                if await self._stays_missing(batch):
                    await self._stored.settle(batch, dict.fromkeys(batch.members, partial(failed, batch, _LOST)))
                    await self._stored.remove(batch)

    async def _find(self, batch: Batch, others: Collection[str]) -> None:
        """Nobody has the answer to its submission. To submit it again before it is known not to exist may pay twice."""
        try:
            id = await self._api.find(batch.name, batch.prepared or "", len(batch.members), others)
        except Undecided:
            if batch.is_attended:
                logger.warning("a batch whose submission was interrupted may be running, and is waited for")
            await self._stored.change(batch.name, is_attended=False)
            return
        if id:
            await self._stored.change(batch.name, stage="accepted", is_attended=False, id=id, missing_since=None)
        elif await self._stays_missing(batch):
            refused = await self._stored.change(batch.name, lambda stored: stored.id is None, stage="refused")
            if refused:
                await self._close_unstarted(refused)

    async def _stays_missing(self, batch: Batch) -> bool:
        now = self._kernel.clock()
        if batch.missing_since is None or batch.missing_since > now:
            await self._stored.change(batch.name, is_attended=False, missing_since=now)
            return False
        return now - batch.missing_since >= self._patience

    async def _close_unstarted(self, batch: Batch) -> None:
        if batch.failure:
            await self._submitter.settle_refused(batch, batch.failure)
        await self._close(batch)

    async def _poll(self, batch: Batch, id: str, is_wanted: bool) -> None:
        if await self._api.has_ended(id):
            try:
                if not await self._collect(batch, id):
                    return
                self._submitter.note_success()
            except BatchFailed as refusal:
                logger.warning("batch %s has failed: %s", id, refusal)
                await self._submitter.settle_refused(batch, failure_of(refusal.error))
            await self._close(batch)
        elif not (is_wanted or batch.is_cancelled):
            await self._api.cancel(id)
            await self._stored.change(batch.name, is_cancelled=True)
        elif batch.missing_since is not None:
            await self._stored.change(batch.name, missing_since=None)

    async def _collect(self, batch: Batch, id: str) -> bool:
        """False while results are missing. They may be paid for, and the next download may have them."""
        missing = set(batch.members)
        unanswered: dict[str, Failure | None] = {}  # settled last, since a reply to the same request may follow
        page: dict[str, Settling] = {}
        size = 0
        results: Any = self._api.results(id)
        try:
            async with aclosing(results):
                async for result in results:
                    item = result.id.removeprefix(f"{batch.name}-")
                    if item not in missing and item not in unanswered:
                        continue
                    missing.discard(item)
                    if result.error or result.body is None:
                        unanswered[item] = result.error and failure_of(result.error)
                        continue
                    unanswered.pop(item, None)
                    body = json.dumps(result.body)  # which, unlike msgspec, takes half of a UTF-16 pair
                    size += len(body)
                    page[item] = partial(answered, batch, body)
                    if len(page) >= PAGE or size >= _PAGE_BYTES:
                        await self._stored.settle(batch, page)
                        page = {}
                        size = 0
        except Exception:
            await self._stored.settle(batch, page)
            raise
        for item, failure in unanswered.items():
            if failure or not batch.is_cancelled:  # which was for another item's sake
                page[item] = partial(failed, batch, failure or _EXPIRED)
        await self._stored.settle(batch, page)
        return await self._gives_up_on(batch, missing)

    async def _gives_up_on(self, batch: Batch, missing: set[str]) -> bool:
        if not missing or not any(item.id in missing for item in await self._stored.waiting_in(batch)):
            return True
        if not await self._stays_missing(batch):
            return False
        if not batch.is_cancelled:
            logger.warning(
                "batch %s has no result for %d of its requests, which are asked again", batch.id, len(missing)
            )
            await self._stored.settle(batch, dict.fromkeys(sorted(missing), partial(failed, batch, _NO_RESULT)))
        return True

    async def _close(self, batch: Batch) -> None:
        if batch.prepared is not None:
            try:
                with suppress(NoSuchBatch):
                    await self._api.discard(batch.id, batch.prepared)
            except (CallError, Declined) as error:
                logger.warning("batch %s could not be deleted at its provider: %s", batch.id or batch.name, error)
        await self._stored.remove(batch)
