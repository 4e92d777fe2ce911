"""Agents. Each is mounted as the handler `agent:NAME`, which takes a prompt and returns an `Answer`."""

from typing import Annotated, Any, Protocol

import msgspec

from quiesce import Turn

from .messages import Message
from .model import Stop

__all__ = ["Agent", "Answer", "Interjector"]

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class Agent(msgspec.Struct, frozen=True, kw_only=True):
    """An `[agents.NAME]` section. A plugin can also `@provide` one, which then needs a `name`.

    `tools` are names or patterns such as "store_*"; None means all.
    `output` is a type, "module:Type", or a JSON Schema.
    """

    name: str = ""
    instructions: str = ""
    model: str = "default"
    tools: list[str] | None = None
    output: Any = None
    max_steps: _Positive = 50
    max_repeats: _Positive = 3


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    output: Any = None
    stop: Stop = "end"


class Interjector(Protocol):
    """Provide one to add to a conversation while an agent runs."""

    async def interject(self, turn: Turn, messages: list[Message], step: int, answered: bool) -> list[Message]:
        """Messages to say before a step or, if the model has `answered`, to make it go on. A turn can be replayed, so
        find them through calls of the turn."""
