"""The skills compiler. A compiled skill is a tool whose `meta["skill"]` names the skill that it replaces."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

import msgspec

from quiesce import Generation, TurnRecord

from .transcripts import Transcript

__all__ = ["Compiler", "Mined", "Miner", "Recurrence", "Replay", "Saving"]


class Recurrence(msgspec.Struct, frozen=True):
    """Calls that three or more turns made in the same order. `saves_tokens` is an estimate, over all those turns.

    It has a `program` if the flow of data explains every argument, and otherwise an `obstacle` that says why not.
    """

    id: str
    tools: list[str]
    flow: list[str]
    turns: int
    saves_tokens: int
    model_calls: int = 0  # that did nothing but go on with it
    loops: list[str] = []
    program: str | None = None
    obstacle: str | None = None


class Saving(msgspec.Struct, frozen=True):
    """`tokens` is an estimate, less what it costs to offer the programs in every request."""

    model_calls: int
    tokens: int


class Replay(msgspec.Struct, frozen=True):
    """Of the turns that have a sequence, those whose calls its program made exactly, and why the others differ."""

    turns: int
    reproduced: int
    differences: dict[str, int]
    saving: Saving | None  # None if, where it was mined, it would have cost more to offer than it saved


class Mined(msgspec.Struct, frozen=True):
    recurring: list[Recurrence]
    replays: dict[str, Replay]  # by the id of each recurrence that has a program
    saving: Saving


class Miner(Protocol):
    async def mine(self, mined: Sequence[Transcript], tried: Sequence[Transcript], mounts: Generation | None) -> Mined:
        """Write programs from some conversations, and replay them on others. Foreign ones have no `mounts`."""


class Compiler(Protocol):
    def mounted(self, folder: Path) -> AbstractAsyncContextManager[None]:
        """Offer a compiled folder as a tool, in place of any installed version, for as long as it is not stale."""

    def recurring(self, turns: Sequence[TurnRecord], mounts: Generation) -> list[Recurrence]:
        """Those that would save most come first."""
