"""The turn that runs a client's call. Every worker has its handler, so that one can finish a call approved later."""

from typing import Any

import msgspec

from quiesce import Event, Turn, handler
from quiesce.contracts.context import TOOLS
from quiesce.contracts.tools import for_model

HANDLER = "mcp.call"


class OfferedCall(msgspec.Struct):
    tool: str
    args: dict[str, Any]
    reach: list[str]  # the tools that a program or a search may use


@handler(name=HANDLER, retries=0)
async def call_offered(turn: Turn, event: Event) -> Any:
    call = event.data_as(OfferedCall)
    tool = turn.mounts.tools.get(call.tool)
    if tool:
        turn = for_model(turn, tool)
    return await turn.with_context(**{TOOLS: call.reach}).call(call.tool, call.args)
