"""What the turns of one hosted agent share."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeVar

from quiesce import Turn

T = TypeVar("T")
Effect = Literal["none", "idempotent", "once"]


class Setup(NamedTuple):
    name: str
    streams: bool
    effects: Mapping[str, Effect]
    tools: list[str]  # patterns of the mounted tools that it is given
    own_tools: Collection[str]
    price: Mapping[str, Any] | None
    holds_back: bool  # nothing is shown until the framework has passed it on
    may_stay_silent: bool

    def effect_of(self, *names: str) -> Effect:
        """A whole name counts before a pattern, and an earlier pattern before a later."""
        exact = (self.effects[name] for name in names if name in self.effects)
        fitting = (effect for pattern, effect in self.effects.items() if any(fnmatchcase(n, pattern) for n in names))
        return next(exact, None) or next(fitting, "once")


def service(turn: Turn, contract: Callable[..., T]) -> T | None:
    """Looked up for each turn. Were it injected, the agent's plugin could not also provide for that service's."""
    return next(iter(turn.mounts.services(contract).values()), None)
