"""Prices and shared limits for the models that are not in `[models]`, which other frameworks' agents ask."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

import anyio.to_thread

from quiesce import Denied, Turn, convert
from quiesce.contracts.limits import Limits
from quiesce.contracts.model import Listener, Request

from ._estimate import Estimator
from ._prices import Cost, Price, listed
from ._routing import Meter


class UnlistedMeters:
    def __init__(self, limits: Limits | None) -> None:
        self._limits = limits
        self._known: dict[tuple[str, str, str], tuple[Cost | None, Estimator]] = {}

    @asynccontextmanager
    async def meter(
        self, turn: Turn, request: Request, name: str, provider: str, model: str, price: Mapping[str, Any] | None
    ) -> AsyncIterator[Listener]:
        if (key := (name, provider, model)) not in self._known:
            self._known[key] = await anyio.to_thread.run_sync(_listed, provider, model), Estimator()
        cost, estimator = self._known[key]
        meter = Meter(turn, cost := convert(price, Price).cost if price else cost)
        if not (shared := self._limits and self._limits.on_model([name, model])):
            yield meter
            return
        if shared.counts_money and cost is None:
            raise Denied(f'[[limits]] limits money, and "{model}" has no known price: give durable() a price=')
        async with shared.permit(turn, lambda: estimator.expect(request, cost)) as meter.spent:
            yield meter
            estimator.learn(request, meter.spent)


def _listed(provider: str, model: str) -> Cost | None:
    return listed(provider, SimpleNamespace(model=model))
