"""Handing a batch to its provider, at most once."""

import logging
from contextlib import suppress
from functools import partial

import anyio
import anyio.lowlevel

from quiesce import CallError, Kernel, LedgerError
from quiesce.contracts.batches import BatchApi, Declined, Line
from quiesce.contracts.model import OVERFLOW, Request
from quiesce.lowlevel import background

from ._records import Batch, Failure, Item, Outcome, forget
from ._stored import Settling, Stored, ended, failed, failure_of

# Below the providers' own limits, since a batch is built in memory, and its record names every item.
_MOST_REQUESTS = 10_000
_MOST_BYTES = 100_000_000
_ENVELOPE = 100  # bytes, around the requests of a batch
_BEATS_A_LEASE = 3


class Submitter:
    def __init__(self, kernel: Kernel, stored: Stored, api: BatchApi, lease: float) -> None:
        self._kernel = kernel
        self._stored = stored
        self._api = api
        self._lease = lease
        self._ceiling = min(api.most_requests, _MOST_REQUESTS)
        self.most_requests = self._ceiling  # fewer for a while, once the provider has found a batch too large

    async def submit(self, batch: Batch) -> None:
        async with background() as tasks:
            tasks.start_soon(self._attend, batch.name)
            lines = await self._lines(batch)
            if lines:
                await self._send(batch.name, {id: batch.members[id] for id in lines}, [*lines.values()])
            else:
                await self._stored.remove(batch)

    async def _attend(self, name: str) -> None:
        while True:
            await anyio.sleep(self._lease / _BEATS_A_LEASE)
            with suppress(LedgerError):
                await self._stored.change(name, lambda batch: batch.is_attended)

    async def _lines(self, batch: Batch) -> dict[str, Line]:
        """The items are read again now that they are claimed, since another batch may just have settled some."""
        lines: dict[str, Line] = {}
        room = min(self._api.most_bytes, _MOST_BYTES) - _ENVELOPE
        for item in await self._stored.waiting_in(batch):
            if await forget_if_ended(self._kernel, item):
                continue
            request = await self._kernel.get(item.key("request"), type=Request)
            if request is None:
                continue
            try:
                line = self._api.line(f"{batch.name}-{item.id}", request)
            except Exception as error:  # a live request will say what is wrong with it, to its own turn alone
                outcome = Outcome(goes_live=f"it cannot be put in a batch ({type(error).__name__})")
                await self._stored.settle(batch, {item.id: partial(ended, outcome)})
                continue
            room -= len(line.data) + 1
            if room < 0 and lines:
                break
            lines[item.id] = line
            await anyio.lowlevel.checkpoint()
        return lines

    async def _send(self, name: str, members: dict[str, str], lines: list[Line]) -> None:
        change = partial(self._stored.change, name)
        try:
            prepared = await self._api.prepare(name, lines)
        except (CallError, Declined) as error:
            await change(stage="refused", is_attended=False, members=members, failure=_failure_in(error))
            raise
        if not await change(_is_claimed, stage="in doubt", members=members, prepared=prepared):
            await self._api.discard(None, prepared)
            return
        try:
            id = await self._api.submit(name, prepared, lines)
        except Declined as error:
            await change(stage="refused", is_attended=False, failure=_failure_in(error))
            raise
        except CallError as error:
            await change(is_attended=False, failure=_failure_in(error))
            raise
        logging.getLogger("quiesce").info("batch %s is submitted, with %d requests", id, len(lines))
        if not await change(stage="accepted", is_attended=False, id=id):
            # This worker stalled, and the others have either collected the batch or given it up.
            with suppress(Declined):
                await self._api.cancel(id)

    @property
    def is_throttled(self) -> bool:
        return self.most_requests < self._ceiling

    def note_success(self) -> None:
        self.most_requests = min(2 * self.most_requests, self._ceiling)

    async def settle_refused(self, batch: Batch, failure: Failure) -> None:
        """The provider would have none of a batch. Whatever this leaves unsettled is gathered again."""
        is_busy = failure.code == "rate_limited" and failure.retry
        is_too_large = failure.code == OVERFLOW and len(batch.members) > 1
        if is_too_large or (is_busy and batch.id):  # it was taken, and then found to overfill the queue
            self.most_requests = max(len(batch.members) // 2, 1)
        if is_too_large or is_busy:
            return
        settling: Settling = partial(failed, batch, failure)
        if failure.code == CallError.code and not failure.retry:  # or else every call would go live, at twice the cost
            message = f'{failure.message} That was the answer to a batch: if the model has none, remove "batch".'
            settling = partial(ended, Outcome(Failure(message, failure.code, retry=False)))
        await self._stored.settle(batch, dict.fromkeys(batch.members, settling))


async def forget_if_ended(kernel: Kernel, item: Item) -> bool:
    from quiesce.admin import session_status  # a worker starts without it

    if (await session_status(kernel, item.session)).turn == item.turn:
        return False
    await forget(kernel, item.call)
    return True


def _is_claimed(batch: Batch) -> bool:
    return batch.stage == "claimed"


def _failure_in(error: CallError | Declined) -> Failure:
    return failure_of(error.error if isinstance(error, Declined) else error)
