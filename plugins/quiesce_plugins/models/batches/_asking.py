"""A turn's side: store the request, park, and read what a batch has made of it.

The call is entered again each time that its turn resumes. It then finds its item, and so stores no second request.
"""

import json
import logging
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from quiesce import CallError, InvalidInput, Kernel, LedgerError, Permanent, Transaction, Turn
from quiesce.contracts.batches import BATCH, BatchApi, BatchSettings, Quote
from quiesce.contracts.model import Listener, Reply, Request
from quiesce.contracts.usage import COST

from ._keys import CALLS
from ._records import NO_LONGER_BATCHED, Item, Outcome, forget, waiting_item

T = TypeVar("T")
logger = logging.getLogger("quiesce")

_A_MOMENT = 0.001
_LEDGER_PAUSE = 1.0


class BatchedModel:
    def __init__(self, kernel: Kernel, model: str, api: BatchApi, settings: BatchSettings | None) -> None:
        self._kernel = kernel
        self._model = model
        self._api = api
        self._settings = settings
        self._note = {BATCH: model}
        self._reason = BATCH, model

    def is_awaited(self, turn: Turn) -> bool:
        return isinstance(turn, Turn) and turn.paused == self._note

    async def reply(
        self,
        turn: Turn,
        request: Request,
        listener: Listener,
        quote: Quote,
        permit: Callable[[], AbstractAsyncContextManager[object]],
        live: Callable[[], Awaitable[Reply]],
    ) -> Reply:
        try:
            item = await self._begin(turn, request, quote, permit)
        except _CannotWait as reason:
            outcome = Outcome(goes_live=str(reason))
        else:
            outcome = await self._outcome(turn, item)
        if outcome.goes_live:
            message = 'session "%s" asks the model "%s" live, at the full price: %s'
            logger.warning(message, getattr(turn, "session", ""), self._model, outcome.goes_live)
            return await live()
        try:
            if outcome.failure:
                raise CallError(outcome.failure.message, code=outcome.failure.code, retry=outcome.failure.retry)
            body = await _patiently(partial(self._kernel.get, item.key("reply")))
            if body is None:
                raise CallError("the reply of a batch was removed before it was read")
            answered = await _patiently(partial(self._kernel.get, CALLS + item.call, type=Item))
            if answered and answered.rates and answered.rates != quote.rates:
                listener = _AtRates(listener, answered.rates)
            return self._api.read(request, json.loads(body), listener)
        except CallError:
            await _patiently(partial(forget, self._kernel, item.call))  # so that a retry asks again
            raise

    async def _begin(
        self, turn: Turn, request: Request, quote: Quote, permit: Callable[[], AbstractAsyncContextManager[object]]
    ) -> Item:
        if not isinstance(turn, Turn):
            raise _CannotWait("its turn is in another process")
        now = self._kernel.clock()
        item = Item(
            id=uuid.uuid4().hex[:16],
            call=turn.idempotency_key,
            model=self._model,
            session=turn.session,
            scope=turn.scope,
            turn=turn.id,
            since=now,
            deadline=now + (self._settings.deadline if self._settings else 0),
            expected=quote.expected,
        )
        async with AsyncExitStack() as stack:
            if not self.is_awaited(turn):
                await stack.enter_async_context(permit())
                try:
                    await stack.enter_async_context(turn.pause(self._note))
                except Permanent:
                    raise _CannotWait('it is asked within a "once" tool, which cannot wait') from None
            # A wait checks what the turn has read, and binds it. So a conflict reruns the turn before its request is
            # stored, and the reply that comes is never one to a prompt which the turn has since dropped.
            with suppress(TimeoutError):
                await turn.wait(f"{CALLS}{item.call}/never", timeout=_A_MOMENT, reason=self._reason)
            try:
                return await _patiently(partial(self._kernel.transact, partial(self._store, item, request)))
            except InvalidInput as error:
                raise _CannotWait(f"its request cannot be stored: {error}") from None

    async def _store(self, item: Item, request: Request, keys: Transaction) -> Item:
        earlier: Item | None = await keys.get(CALLS + item.call, type=Item)
        if earlier and earlier.model == item.model:
            return earlier
        if self._settings is None:
            raise _CannotWait(NO_LONGER_BATCHED)
        if earlier:  # it failed, and this model is its fallback
            earlier.remove(keys)
        keys.put(item.key("request"), request)
        keys.put(CALLS + item.call, item)
        return item

    async def _outcome(self, turn: Turn, item: Item) -> Outcome:
        """The key decides, since after a retry of the turn the journal still holds the waits for an earlier request."""
        key = item.key("outcome")
        while True:
            with suppress(TimeoutError):
                await turn.wait(key, timeout=item.deadline - self._kernel.clock(), reason=self._reason)
            outcome = await _patiently(partial(self._kernel.transact, partial(self._settled, item)))
            if outcome:
                return outcome

    async def _settled(self, item: Item, keys: Transaction) -> Outcome | None:
        outcome: Outcome | None = await keys.get(item.key("outcome"), type=Outcome)
        if outcome or self._kernel.clock() < item.deadline:
            return outcome
        outcome = Outcome(goes_live=f"no batch has answered in {item.deadline - item.since:g} s")
        waiting = await waiting_item(keys, item.id, item.call)
        if waiting:
            waiting.settle(keys, outcome)
        return outcome


class _CannotWait(Exception):
    pass


class _AtRates:
    """Prices a reply as it was submitted, since the config has changed meanwhile."""

    def __init__(self, listener: Listener, rates: dict[str, float]) -> None:
        self._listener = listener
        self._rates = rates

    def output(self, kind: str, data: Any) -> None:
        self._listener.output(kind, data)

    def record_usage(self, **amounts: float) -> None:
        amounts.setdefault(COST, sum(rate * amounts.get(name, 0) for name, rate in self._rates.items()))
        self._listener.record_usage(**amounts)


async def _patiently(operation: Callable[[], Awaitable[T]]) -> T:
    """The ledger's failure is not the call's."""
    while True:
        try:
            return await operation()
        except LedgerError as error:
            logger.warning("a batched call cannot be looked up, and will be tried again: %s", error)
            await anyio.sleep(_LEDGER_PAUSE)
