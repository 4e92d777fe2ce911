"""A conversation that was recorded, here or elsewhere. `quiesce.shared.transcripts` reads them."""

from typing import Any

import msgspec

from .messages import Block, Message, Text, Thinking, ToolCall, ToolResult

__all__ = ["Transcript"]


class Transcript(msgspec.Struct, frozen=True):
    """One conversation. `fields` are the other keys of its record.

    `unrecorded` is the bytes that each request is known to have had beyond what the record holds.
    `bills` are the amounts that its replies say that they used, for those that do.
    """

    name: str
    messages: list[Message]
    instructions: str = ""
    fields: dict[str, Any] = {}
    scope: str | None = None
    unrecorded: int = 0
    bills: list[dict[str, float]] = []

    @property
    def preamble(self) -> int:
        """The bytes that each request begins with: the instructions, and the tools if the record lists them."""
        tools = self.fields.get("tools")
        return self.unrecorded + len(self.instructions.encode()) + (len(msgspec.json.encode(tools)) if tools else 0)

    def sizes(self) -> list[int]:
        """The bytes of each message's text, calls and results."""
        return [sum(map(_size, message.content)) for message in self.messages]


def _size(block: Block) -> int:
    if isinstance(block, ToolCall):
        return len(block.name) + len(msgspec.json.encode(block.arguments))
    parts = block.parts if isinstance(block, ToolResult) else [block]
    return sum(len(part.text.encode()) for part in parts if isinstance(part, Text | Thinking))
