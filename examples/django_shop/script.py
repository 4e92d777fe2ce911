"""Stands in for a model."""

import re

from quiesce.contracts.messages import Block, ToolCall, ToolResult
from quiesce.contracts.model import Request


def reply(request: Request) -> str | list[Block]:
    order = int(re.findall(r"\d+", request.messages[0].text)[-1])
    last = request.messages[-1].content[0]
    if not isinstance(last, ToolResult):
        return [ToolCall("", "is_in_stock", {"order": order})]
    if last.content == "false":
        return [ToolCall("", "refund", {"order": order, "reason": "It is out of stock."})]
    if last.content == "true":
        return "It is on its way."
    return str(last.content)
