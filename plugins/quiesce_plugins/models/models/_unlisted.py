"""Prices and shared limits for the models that are not in `[models]`, which other frameworks' agents ask."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

import anyio.to_thread

from quiesce import Denied, Turn, convert
from quiesce.contracts.limits import Limits
from quiesce.contracts.model import Metered, Request

from ._estimate import Estimator
from ._prices import Cost, Price, listed
from ._routing import Meter


class UnlistedMeters:
    def __init__(self, limits: Limits | None) -> None:
        self._limits = limits
        self.unpriced: dict[str, str] = {}  # for each agent, the model that last answered it, if that has no price
        self._listed: dict[tuple[str, str], Cost | None] = {}
        self._estimators: dict[tuple[str, str], Estimator] = {}

    @asynccontextmanager
    async def meter(
        self, turn: Turn, request: Request, name: str, provider: str, model: str, price: Mapping[str, Any] | None
    ) -> AsyncIterator[Metered]:
        cost = convert(price, Price).cost if price else await self.cost_of(provider, model)
        meter = _AgentMeter(turn, cost, self, name, is_given=bool(price))
        shared = self._limits and self._limits.on_model([name, model])
        if not shared:
            yield meter
            return
        if shared.counts_money and cost is None:
            raise Denied(f'[[limits]] limits money, and "{model}" has no known price: give durable() a price=')
        estimator = self._estimators.setdefault((name, model), Estimator())
        async with shared.permit(turn, lambda: estimator.expect(request, cost)) as meter.spent:
            yield meter
            estimator.learn(request, meter.spent)

    def record(
        self,
        turn: Turn,
        name: str,
        provider: str,
        model: str,
        price: Mapping[str, Any] | None,
        amounts: Mapping[str, float],
    ) -> None:
        cost = self._look_up(provider, model)  # its caller may be unable to wait for a thread
        if cost is None and price:
            cost = convert(price, Price).cost
        if cost is None:
            self.unpriced[name] = model
        Meter(turn, cost).record_usage(**amounts)

    def forget(self, name: str) -> None:
        self.unpriced.pop(name, None)

    async def cost_of(self, provider: str, model: str) -> Cost | None:
        if (provider, model) not in self._listed:
            await anyio.to_thread.run_sync(self._look_up, provider, model)
        return self._listed[provider, model]

    def _look_up(self, provider: str, model: str) -> Cost | None:
        if (provider, model) not in self._listed:
            self._listed[provider, model] = listed(provider, SimpleNamespace(model=model))
        return self._listed[provider, model]


class _AgentMeter(Meter):
    def __init__(self, turn: Turn, cost: Cost | None, meters: UnlistedMeters, agent: str, *, is_given: bool) -> None:
        super().__init__(turn, cost)
        self._meters = meters
        self._agent = agent
        self._is_given = is_given

    async def record_reply(self, provider: str, model: str, amounts: Mapping[str, float]) -> None:
        with anyio.CancelScope(shield=True):  # the reply is paid for
            own = None if self._is_given else await self._meters.cost_of(provider, model)
        cost = own or self._cost
        if cost is None:
            self._meters.unpriced[self._agent] = model
            self.record_usage(**amounts)
        else:
            self._meters.unpriced.pop(self._agent, None)
            self.record_usage(**amounts, cost=cost(amounts))
