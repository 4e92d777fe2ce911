"""The handler `call`, which makes one tool call a turn of its own."""

from typing import Any

import msgspec

from quiesce import Event, Turn, handler


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    tool: str
    args: dict[str, Any] = {}


@handler(name="call", retries=0)
async def call(turn: Turn, event: Event) -> Any:
    message = event.data_as(_Message)
    return await turn.call(message.tool, message.args)
