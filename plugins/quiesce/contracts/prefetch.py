"""Reads that run before the model asks for them. `quiesce.shared.read_ahead` puts them in a conversation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from quiesce import Turn

from .messages import Message
from .tools import Offer
from .transcripts import Transcript

__all__ = ["READ_AHEAD", "Bill", "Forecast", "Prefetcher", "Read", "RuleReport", "TokenCosts"]

READ_AHEAD = "read_ahead"  # the kind of log entry that holds the list of `Read`s which joined the message before it


class Read(msgspec.Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    text: str


class RuleReport(msgspec.Struct, frozen=True):
    """A model does not say which results it has used. So `hits`, `wasted_tokens` and the savings are estimates.

    They rest on `rate`: how often the model asks for the read when it is not given it, over `trials` such cases.
    """

    agent: str
    rule: str
    trials: int
    rate: float
    made: int
    hits: int
    asked_again: int  # though it had been given
    failed: int
    wasted_tokens: int
    saved_calls: int
    saved_dollars: float | None  # less the cost of the waste. None if the model has no price.


class TokenCosts(msgspec.Struct, frozen=True):
    """What a token costs. The defaults are usual ratios to one of uncached input, for a model that has no price."""

    cache_write: float = 1.25
    cache_read: float = 0.1
    output: float = 5.0
    are_dollars: bool = False


class Bill(msgspec.Struct):
    """`cost` is with caching, in the units of the `TokenCosts`."""

    model_calls: int = 0
    input_tokens: int = 0
    cost: float = 0.0


class Forecast(msgspec.Struct, frozen=True):
    """What prefetching would have done to recorded conversations, had the model used each result that it was given."""

    learnt_from: int
    tried_on: int
    live: Bill
    prefetched: Bill
    rules: list[RuleReport]


class Prefetcher(Protocol):
    """The turn is in the agent's context, and `messages` are as its model is sent them."""

    async def read_ahead(
        self, turn: Turn, offers: Mapping[str, Offer], messages: Sequence[Message], key: str
    ) -> list[Read]:
        """The reads that are worth making after the results in the last message. `key` names them in the journal."""

    async def learn(
        self, turn: Turn, offers: Mapping[str, Offer], instructions: str, messages: Sequence[Message], start: int
    ) -> None:
        """From a turn that has its answer, and whose messages begin at `start`. The `instructions` are every user's."""

    async def rules(self) -> list[RuleReport]:
        """Of every agent. Those that have saved most come first."""

    async def forecast(
        self,
        learnt: Sequence[Transcript],
        tried: Sequence[Transcript],
        is_read: Callable[[str], bool],
        costs: TokenCosts,
    ) -> Forecast:
        """Learn from some conversations, and go on with the others. Nothing is called, and nothing is kept."""
