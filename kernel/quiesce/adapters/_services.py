"""What the turns of one hosted agent share."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from ..contracts.control import Approvals
from ..contracts.model import Meters
from ..contracts.tools import Catalogue, Curator, Lenience, Pager

Effect = Literal["none", "idempotent", "once"]


class Services(NamedTuple):
    name: str
    streams: bool
    effects: Mapping[str, Effect]
    tools: list[str]  # patterns of the mounted tools that it is given
    own_tools: Collection[str]
    price: Mapping[str, Any] | None
    meters: Meters | None
    approvals: Approvals | None
    catalogue: Catalogue | None
    curator: Curator | None
    lenience: Lenience | None
    pager: Pager | None

    def effect_of(self, *names: str) -> Effect:
        """A whole name counts before a pattern, and an earlier pattern before a later."""
        exact = (self.effects[name] for name in names if name in self.effects)
        fitting = (effect for pattern, effect in self.effects.items() if any(fnmatchcase(n, pattern) for n in names))
        return next(exact, None) or next(fitting, "once")
