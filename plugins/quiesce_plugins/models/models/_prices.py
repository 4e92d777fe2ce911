"""What a request cost, in dollars."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec

Cost = Callable[[Mapping[str, float]], float]
_Rate = Annotated[float, msgspec.Meta(ge=0)]
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
# An assumption, until genai-prices lists the default model: it counts at the highest price that a Sonnet has had.
_COUNTED_AS = {"claude-sonnet-5-6": ["claude-sonnet-4-6"]}


class Price(msgspec.Struct, frozen=True):
    """Dollars for a million tokens."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None

    def cost(self, amounts: Mapping[str, float]) -> float:
        rates = (self.input if rate is None else rate for rate in msgspec.structs.astuple(self))
        return float(sum(amounts.get(name, 0) * rate for name, rate in zip(_TOKENS, rates, strict=True))) / 1e6


def listed(backend: str, settings: Any) -> Cost | None:
    """From the data that genai-prices ships with; nothing is fetched. Slow the first time, so run it in a thread."""
    provider = backend
    model = settings.model
    if backend == "pydantic-ai":
        provider, _, model = model.partition(":")
    base_url = getattr(settings, "base_url", None)
    for_an_hour = getattr(settings, "cache", None) == "1h"
    # An address that it does not know may be a proxy in front of the backend's own provider.
    places = [*([{"provider_api_url": base_url}] if base_url else []), {"provider_id": provider}]
    for name in (model, *_COUNTED_AS.get(model, ())):
        for place in places:
            cost = partial(_cost, name, place, for_an_hour)
            with suppress(LookupError):
                cost({"input_tokens": 1})
                return cost
    return None


def _cost(model: str, place: dict[str, Any], cached_for_an_hour: bool, amounts: Mapping[str, float]) -> float:
    from genai_prices import Usage, calc_price

    counts = {name: int(amounts.get(name, 0)) for name in _TOKENS}
    counts["input_tokens"] += counts["cache_read_tokens"] + counts["cache_write_tokens"]  # its convention
    if cached_for_an_hour:
        counts["cache_write_1h_tokens"] = counts["cache_write_tokens"]
    elif "cache_write_1h_tokens" in amounts:  # those of the writes that are kept for an hour
        counts["cache_write_1h_tokens"] = int(amounts["cache_write_1h_tokens"])
    return float(calc_price(Usage(**counts), model, **place).total_price)
