"""Agents. Each is mounted as the handler `agent:NAME`, which takes a prompt and returns an `Answer`."""

from typing import Annotated, Any

import msgspec

from .model import Stop

__all__ = ["Agent", "Answer"]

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
