"""The handler `call`, which makes one tool call a turn of its own."""

from typing import Any

import msgspec

from quiesce import Event, Turn, handler
from quiesce.contracts.names import CALL
from quiesce.contracts.tools import Catalogue


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    tool: str
    args: dict[str, Any] = {}


@handler(name=CALL, retries=0)
async def call(turn: Turn, event: Event, catalogue: Catalogue) -> Any:
    message = event.data_as(_Message)
    offer = None if message.tool in turn.mounts.tools else catalogue.offers(turn).get(message.tool)
    return await turn.call(offer.tool.name if offer else message.tool, message.args)
