"""The limits that all workers share, for the plugin that mounts models, which alone knows the one that answers."""

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from quiesce import Turn

__all__ = ["Limits", "ModelLimits", "Spending"]


class Spending(msgspec.Struct, omit_defaults=True):
    tokens: float = 0.0
    money: float = 0.0


class ModelLimits(Protocol):
    counts_money: bool

    def permit(self, turn: Turn, expected: Callable[[], Spending]) -> AbstractAsyncContextManager[Spending]:
        """Hold the turn until a request may start. Add what the request spends to the value that this yields."""


class Limits(Protocol):
    def on_model(self, names: Collection[str]) -> ModelLimits | None:
        """The limits on a model that goes by these names, if there are any."""
