"""The skills compiler. A compiled skill is a tool whose `meta["skill"]` names the skill that it replaces."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import msgspec

from quiesce import Generation, TurnRecord

__all__ = ["Compiler", "Recurrence"]


class Recurrence(msgspec.Struct, frozen=True):
    """Calls that three or more turns made in the same order. `saves_tokens` is an estimate, over all those turns."""

    id: str
    tools: list[str]
    flow: list[str]
    turns: int
    saves_tokens: int


class Compiler(Protocol):
    def mounted(self, folder: Path) -> AbstractAsyncContextManager[None]:
        """Offer a compiled folder as a tool, in place of any installed version, for as long as it is not stale."""

    def recurring(self, turns: Sequence[TurnRecord], mounts: Generation) -> list[Recurrence]:
        """Those that would save most come first."""
