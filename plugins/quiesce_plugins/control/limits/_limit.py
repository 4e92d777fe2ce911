"""One `[[limits]]` entry."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from quiesce import Turn, suggest

_Count = Annotated[int, msgspec.Meta(ge=1)] | None
_Amount = Annotated[float, msgspec.Meta(gt=0)]
_KINDS = ("tool", "model", "handler")
_ROOTS = ("scope", "session", "args", "data", "context")


class Limit(msgspec.Struct, omit_defaults=True):
    tool: str | None = None
    model: str | None = None
    handler: str | None = None
    name: str = ""
    key: str = ""
    concurrency: _Count = None
    rate: _Count = None
    per: Annotated[float, msgspec.Meta(gt=0, le=366 * 86400)] = 60.0
    tokens_per_minute: _Amount | None = None
    money_per_minute: _Amount | None = None

    def __post_init__(self) -> None:
        if sum(bool(getattr(self, kind)) for kind in _KINDS) != 1:
            raise ValueError('needs exactly one of "tool", "model" and "handler"')
        if (self.tokens_per_minute or self.money_per_minute) and not self.model:
            raise ValueError('counts tokens or money, which only a limit on a "model" can')
        if not (self.concurrency or self.rate or self.tokens_per_minute or self.money_per_minute):
            raise ValueError('limits nothing: give it "concurrency", "rate", "tokens_per_minute" or "money_per_minute"')
        if self.per != 60 and not self.rate:
            raise ValueError('has "per", which is the seconds that a "rate" is counted over, and no "rate"')
        self.key = self.key.removeprefix("{").removesuffix("}")  # as a trigger's template would write it
        root = self.key.partition(".")[0]
        if self.key and (root not in _ROOTS or "{" in self.key):
            hint = suggest(root, _ROOTS) or f" Start it with one of: {', '.join(_ROOTS)}."
            raise ValueError(f'has the key "{self.key}", which is not known.{hint}')
        if root == "args" and not self.tool:
            raise ValueError(f'has the key "{self.key}", and only a "tool" has arguments')

    @property
    def target(self) -> tuple[str, str]:
        return next((kind, getattr(self, kind)) for kind in _KINDS if getattr(self, kind))

    @property
    def default_name(self) -> str:
        return " ".join(self.target) + (f" by {self.key}" if self.key else "")

    def covers(self, kind: str, *names: str) -> bool:
        pattern = getattr(self, kind)
        return bool(pattern) and any(fnmatchcase(name, pattern) for name in names)

    def key_of(self, turn: Turn, args: Mapping[str, Any]) -> str:
        """Those that lack the key share one, so that none escapes the limit."""
        if not self.key:
            return ""
        root, *steps = self.key.split(".")
        value: Any = args if root == "args" else turn.event.data if root == "data" else getattr(turn, root)
        for step in steps:
            if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                value = value.get(step) if isinstance(value, Mapping) else None
        if value is None or isinstance(value, str):
            return value or ""
        return msgspec.json.encode(dict(value) if isinstance(value, Mapping) else value, order="sorted").decode()
