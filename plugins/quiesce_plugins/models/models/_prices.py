"""What a request cost, in dollars."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

Cost = Callable[[Mapping[str, float]], float]
_Rate = Annotated[float, msgspec.Meta(ge=0)]
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class Price(msgspec.Struct, frozen=True):
    """Dollars for a million tokens."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None

    def cost(self, amounts: Mapping[str, float]) -> float:
        rates = (self.input if rate is None else rate for rate in msgspec.structs.astuple(self))
        return float(sum(amounts.get(name, 0) * rate for name, rate in zip(_TOKENS, rates, strict=True))) / 1e6


def listed(backend: str, model: str, base_url: str | None) -> Cost | None:
    """From the data that genai-prices ships with; nothing is fetched. Slow the first time, so run it in a thread."""
    from genai_prices import Usage, calc_price

    def cost_at(provider: dict[str, Any]) -> Cost:
        def cost(amounts: Mapping[str, float]) -> float:
            counts = {name: int(amounts.get(name, 0)) for name in _TOKENS}
            counts["input_tokens"] += counts["cache_read_tokens"] + counts["cache_write_tokens"]  # its convention
            return float(calc_price(Usage(**counts), model, **provider).total_price)

        return cost

    # An address that it does not know may be a proxy in front of the backend's own provider.
    for provider in [*([{"provider_api_url": base_url}] if base_url else []), {"provider_id": backend}]:
        try:
            cost_at(provider)({"input_tokens": 1})
        except LookupError:
            continue
        return cost_at(provider)
    return None
