"""Evaluation: what a scorer is shown of a case's run."""

from collections.abc import Awaitable, Mapping
from typing import Any, Protocol

import msgspec

from .messages import Message

__all__ = ["Made", "Run", "Score", "Scorer"]


class Made(msgspec.Struct):
    """A call to a tool, by the agent, a program, another tool or a subagent."""

    name: str
    arguments: dict[str, Any]
    effect: bool = False
    refused: str | None = None  # why it was stopped before the tool, or its stand-in, could run
    failed: bool = False


class Run(msgspec.Struct):
    """What an agent did. `text` and `output` are its last answer's, and `state` has every key of the ledger."""

    messages: list[Message]
    calls: list[Made]
    text: str
    output: Any
    state: Mapping[str, Any]


class Score(msgspec.Struct, frozen=True):
    passed: bool
    reason: str = ""


class Scorer(Protocol):
    """Provide one, and a case names it by the function that provides it: `"scorers": {NAME: SETTINGS}`."""

    def score(self, run: Run, settings: Any) -> Score | Awaitable[Score]: ...
