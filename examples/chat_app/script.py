"""Stands in for a model. Try "Where is order 7?", "Refund order 7", or any message with a file."""

import json
import re

from quiesce.contracts.messages import Block, Image, Text, ToolCall, ToolResult
from quiesce.contracts.model import Request


def reply(request: Request) -> str | list[Block]:
    prompt = next(each for each in reversed(request.messages) if each.role == "user" and not _results(each.content))
    tools, asked = {tool.name for tool in request.tools}, re.search(r"(refund)?.*?order (\d+)", prompt.text.lower())
    for result in _results(request.messages[-1].content):
        if result.is_error:
            return f"I am sorry, that did not work: {result.content}."
        if str(result.content).startswith("{"):
            order = json.loads(str(result.content))
            about = "Order {number}, your {item} at {euros} euros, is {status}.".format(**order)
            return f"{about} Thank you for your patience, and do write again if there is anything else that I can do."
    if asked and not asked[1]:
        return [ToolCall("", "find_order", {"number": int(asked[2])})]
    if asked and "refund" not in tools:
        return [Text("Billing will help you with that."), ToolCall("", "transfer_to_billing")]
    if asked:
        refund = {"order": int(asked[2]), "reason": prompt.text[:200]}
        return [Text("Let me refund that."), ToolCall("", "refund", {"request": refund})]
    files = [block.name for block in prompt.content if isinstance(block, Image)]
    if files := files + re.findall(r'The file "(.*)":', prompt.text):
        return f"Thank you, I have {' and '.join(files)}."
    return 'Ask me "Where is order 7?" or "Refund order 7".'


def _results(blocks: list[Block]) -> list[ToolResult]:
    return [block for block in blocks if isinstance(block, ToolResult)]
