"""Limits on each model, and failover between them. Each worker keeps its own, but for those in `[[limits]]`."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Annotated, Any

import anyio
import anyio.to_thread
import msgspec

from quiesce import CallError, Turn
from quiesce.contracts.batches import BATCH, Batched, BatchSettings, Quote
from quiesce.contracts.context import HANDLES_REFUSALS
from quiesce.contracts.limits import ModelLimits, Spending
from quiesce.contracts.model import FAILOVER, Busy, Failover, Listener, Model, Reply, Request
from quiesce.contracts.usage import COST, TOKENS, Rates
from quiesce.shared.backends import counted_request

from ._attachments import reply_despite_attachments
from ._estimate import Estimator, spending_of
from ._prices import Cost, Price

_FIRST_REST = 1.0
_LONGEST_REST = 60.0
_LONGEST_HOLD = 3600.0
_LONGEST_REASON = 500
_SAMPLE = 1000  # tokens, from whose cost a rate is taken. A far larger request may cost more for each.


class Policy(msgspec.Struct, frozen=True):
    """The keys of `[models.NAME]` that every backend has."""

    fallback: list[str] = []
    concurrency: Annotated[int, msgspec.Meta(ge=1)] | None = None
    requests_per_minute: Annotated[float, msgspec.Meta(gt=0)] | None = None
    price: Price | None = None
    batch: bool | BatchSettings = False

    @property
    def batching(self) -> BatchSettings | None:
        return BatchSettings() if self.batch is True else self.batch or None


class Meter:
    """Adds the cost to a request's usage."""

    def __init__(self, listener: Listener, cost: Cost | None) -> None:
        self._listener = listener
        self._cost = cost
        self.streamed = False
        self.spent: Spending | None = None  # counted only under a shared limit, or in a batch

    def output(self, kind: str, data: Any) -> None:
        self.streamed = True
        self._listener.output(kind, data)

    def record_usage(self, **amounts: float) -> None:
        if self._cost and "cost" not in amounts:
            amounts["cost"] = self._cost(amounts)
        if self.spent is not None:
            more = spending_of(amounts)
            self.spent.tokens = self.spent.tokens + more.tokens
            self.spent.money = self.spent.money + more.money
        self._listener.record_usage(**amounts)


class Lane:
    """One model, with its limits and its health."""

    def __init__(self, name: str, model: Model, policy: Policy, look_up: Callable[[], Cost | None] | None) -> None:
        self.name = name
        self.model = model
        self.policy = policy
        self._is_looked_up = look_up is not None  # or else it is scripted, or its backend reports costs itself
        self._look_up = None if policy.price else look_up
        self._cost: Cost | None = policy.price.cost if policy.price else None
        self._slots = anyio.Semaphore(policy.concurrency) if policy.concurrency else nullcontext()
        self.shared: ModelLimits | None = None
        self.batched: Callable[[], Batched] | None = None
        self._estimator = Estimator()
        self._queue = anyio.Lock()
        self._next_start = self._held_until = self._rest = 0.0
        self.rests_until = 0.0  # until then, other models are tried first

    async def cost(self) -> Cost | None:
        if self._look_up is not None:
            async with self._queue:
                if self._look_up is not None:
                    self._cost = await anyio.to_thread.run_sync(self._look_up)
                    self._look_up = None
        return self._cost

    async def lacks_a_price(self) -> bool:
        return self._is_looked_up and await self.cost() is None

    async def meter(self, listener: Listener) -> Meter:
        if self._look_up is not None:
            await self.cost()
        return Meter(listener, self._cost)

    def reply(self, request: Request, meter: Meter, turn: Turn) -> Awaitable[Reply]:
        if self.batched and (self.policy.batching or self.is_awaited(turn)):
            return self._reply_in_batch(self.batched(), request, meter, turn)
        return self._reply_live(request, meter, turn)

    async def _reply_in_batch(self, batched: Batched, request: Request, meter: Meter, turn: Turn) -> Reply:
        permit = partial(self._permit_for_batch, request, turn)
        live = partial(self._reply_live, request, meter, turn)
        discounted = Meter(turn, self._cost and self.usual_cost)
        discounted.spent = Spending()
        reply = await batched.reply(turn, request, discounted, await self._quote(request), permit, live)
        self._estimator.learn(request, discounted.spent)
        return reply

    async def _quote(self, request: Request) -> Quote:
        expected = self._estimator.expect(request, self.usual_cost)
        return Quote(await self.rates(), {"expected_tokens": expected.tokens, COST: expected.money})

    async def rates(self) -> Rates:
        if await self.cost() is None:
            return {}
        return {name: self.usual_cost({name: _SAMPLE}) / _SAMPLE for name in TOKENS}

    def usual_cost(self, amounts: Mapping[str, float]) -> float:
        """In a batch, if it has them."""
        batching = self.policy.batching
        discount = batching.discount if batching else 0.0
        return self._cost(amounts) * (1 - discount) if self._cost else 0.0

    @asynccontextmanager
    async def _permit_for_batch(self, request: Request, turn: Turn) -> AsyncIterator[None]:
        """No permit is kept while the turn is parked, so the request counts at its estimate."""
        if self.shared is None:
            yield
            return
        expected = self._estimator.expect(request, self.usual_cost)
        async with self.shared.permit(turn, lambda: expected) as spent:
            spent.tokens = expected.tokens
            spent.money = expected.money
            yield

    def is_awaited(self, turn: Turn) -> bool:
        if self.batched is None or not isinstance(turn, Turn) or BATCH not in (turn.paused or ()):
            return False
        return self.batched().is_awaited(turn)

    def _reply_live(self, request: Request, meter: Meter, turn: Turn) -> Awaitable[Reply]:
        if self.shared is None:
            return self._reply(request, meter, turn)
        return self._reply_with_permit(self.shared, request, meter, turn)

    async def _reply_with_permit(self, shared: ModelLimits, request: Request, meter: Meter, turn: Turn) -> Reply:
        async with shared.permit(turn, lambda: self._estimator.expect(request, self._cost)) as meter.spent:
            reply = await self._reply(request, meter, turn)
            self._estimator.learn(request, meter.spent)
            return reply

    async def _reply(self, request: Request, meter: Meter, turn: Turn) -> Reply:
        async with self._slots:
            if self.policy.requests_per_minute or (self._held_until and self._held_until > anyio.current_time()):
                await self._wait_for_turn()
            try:
                with counted_request():  # a hosted agent's tool may be the caller
                    if turn.context.get(HANDLES_REFUSALS):
                        reply = await self.model.reply(request, meter)
                    else:
                        reply = await reply_despite_attachments(self.model, request, meter)
            except CallError as error:
                if _is_outage(error):
                    self._back_off(error)
                raise
        self._rest = 0.0
        return reply

    async def _wait_for_turn(self) -> None:
        async with self._queue:
            while (start := max(self._next_start, self._held_until)) > anyio.current_time():
                await anyio.sleep_until(start)
            if self.policy.requests_per_minute:
                self._next_start = anyio.current_time() + 60 / self.policy.requests_per_minute

    def _back_off(self, error: CallError) -> None:
        now = anyio.current_time()
        if isinstance(error, Busy):
            self._held_until = max(self._held_until, now + min(error.retry_after, _LONGEST_HOLD))
        if now >= self.rests_until:  # requests that fail together count once
            self._rest = min(max(self._rest * 2, _FIRST_REST), _LONGEST_REST)
        self.rests_until = max(now + self._rest, self._held_until)


def _is_outage(error: CallError) -> bool:
    """As opposed to a fault in the request, which another model would refuse too."""
    return error.retry or error.code in ("credentials", "rate_limited", "overloaded")


async def route(lanes: list[Lane], request: Request, turn: Turn) -> Reply:
    if len(lanes) == 1:
        return await lanes[0].reply(request, await lanes[0].meter(turn), turn)
    now = anyio.current_time()
    errors = list[CallError]()
    # A call that resumes goes back to the batch that has its request, or it would be paid for twice.
    lanes = sorted(lanes, key=lambda lane: (not lane.is_awaited(turn), max(lane.rests_until, now)))
    for lane in lanes:
        meter = await lane.meter(turn)
        try:
            return await lane.reply(request, meter, turn)
        except CallError as error:
            if not _is_outage(error):
                raise
            why = str(error)[:_LONGEST_REASON]
            errors.append(CallError(f'model "{lane.name}": {error}', code=error.code, retry=error.retry))
        if len(errors) < len(lanes):
            logging.getLogger("quiesce").warning("%s. Trying another model.", errors[-1])
            if isinstance(turn, Turn):  # that of another process has no log here
                turn.log(FAILOVER, Failover(lane.name, why, lanes[len(errors)].name))
            if meter.streamed:
                turn.output("retract", "another model takes over")
    hopeful = next((error for error in errors if error.retry), errors[0])
    raise CallError("; ".join(map(str, errors)), code=hopeful.code, retry=hopeful.retry)
