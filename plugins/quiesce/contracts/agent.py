"""Agents. Each is mounted as the handler `agent:NAME`, which takes a prompt and returns an `Answer`."""

from typing import Annotated, Any, Protocol

import msgspec

from quiesce import Turn

from .messages import Message
from .model import Stop

__all__ = ["PROMPT_OPTION", "TRUSTED_OPTION", "Agent", "Answer", "Briefing", "Hosted", "Interjector"]

# Keys of a trigger's `options`
PROMPT_OPTION = "prompt"  # a template that makes the agent's prompt from the event
TRUSTED_OPTION = "trusted"  # true if the event's text is not to be marked as data
FILTERED_OPTION = "entry"  # on a trigger that leads to filters first: its `[[triggers]]` entry

FILTER_GATE = "triggers.gate"  # the handler that runs those filters. Its result says what it did with the event.
NOT_REFUSED = ("fired", "held", "passed")  # how that result begins, unless the filters have dropped the event

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class Agent(msgspec.Struct, frozen=True, kw_only=True):
    """An `[agents.NAME]` section. A plugin can also `@provide` one, which then needs a `name`.

    `tools` are names or patterns such as "store_*"; None means all.
    `output` is a type, "module:Type", or a JSON Schema.
    `briefing` follows the instructions. It and `tools` may hold fields such as `{context.user}`.
    `prepare` is a function, or "module:function", from the turn to a `Briefing` or its text.
    `handoffs` are the agents that it may pass the conversation to, which it knows by their `description`.
    An empty answer fails the turn, unless the agent `may_stay_silent`.
    With `prefetch`, the reads that usually follow a result are made at once, and given to the model with it.
    `client_tools` are the names or patterns of the tools that a chat's client may add; None means any. A call to one
    waits `client_timeout` seconds for its result.
    """

    name: str = ""
    instructions: str = ""
    model: str = "default"
    tools: list[str] | None = None
    output: Any = None
    max_steps: _Positive = 50
    max_repeats: _Positive = 3
    briefing: str = ""
    prepare: Any = None
    handoffs: list[str] = []
    description: str = ""
    may_stay_silent: bool = False
    prefetch: bool = False
    client_tools: list[str] | None = None
    client_timeout: Annotated[float, msgspec.Meta(gt=0)] = 3600.0


class Briefing(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an agent has for one user: more `instructions`, and `tools` and a `model` in place of its own."""

    instructions: str = ""
    tools: list[str] | None = None
    model: str | None = None


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    output: Any = None
    stop: Stop = "end"
    agent: str = ""  # that answered, if the one that was asked has handed the conversation on
    left_out: list[str] = []  # for the user, a sentence on each thing that the provider refused in this turn

    def with_output(self, output: Any) -> "Answer":
        """With a typed output. One of None is kept as `null`, or a parent would be given the text in its place."""
        return msgspec.structs.replace(self, output=msgspec.Raw(b"null") if output is None else output)

    @property
    def shortfall(self) -> str | None:
        """Why it is no whole answer, if it is not."""
        if self.stop == "max_tokens":
            return "the answer was cut short by the model's limit on tokens"
        if self.stop == "refusal":
            return "the model refused to answer"
        return None

    def as_failure(self) -> str:
        """The `shortfall`, with what the model did say."""
        return f"{self.shortfall}: {self.text[:2000]}".removesuffix(": ")


class Hosted(msgspec.Struct, frozen=True):
    """What an agent of another framework has. Its tools and models are not mounted, so checks ask this."""

    name: str = ""
    tools: frozenset[str] = frozenset()
    models: frozenset[str] = frozenset()
    has_more_tools: bool = False  # which show only when it runs, as those of an MCP server do
    not_durable: tuple[str, ...] = ()  # a sentence for each part of it that the journal cannot cover
    checks_output: bool = False  # it has a guardrail or the like, which may block or change a reply or a result


class Interjector(Protocol):
    """Provide one to add to a conversation while an agent runs."""

    async def interject(self, turn: Turn, messages: list[Message], step: int, answered: bool) -> list[Message]:
        """Messages to say before a step or, if the model has `answered`, to make it go on. A turn can be replayed, so
        find them through calls of the turn."""
