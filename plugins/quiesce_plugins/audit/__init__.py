"""Measures how much of the work stays out of the model. The command is `quiesce audit`."""

import msgspec

from quiesce import provide, settings


class Price(msgspec.Struct):
    """Dollars for a million tokens."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None


@settings
class Settings(msgspec.Struct):
    prices: dict[str, Price] = {}


class Prices(dict[str, Price]):
    """By the name of the model."""


@provide
def prices(own: Settings) -> Prices:
    return Prices(own.prices)
