"""Stands in for a model. Try "Where is order 7?", "Refund order 7 and order 8", "Make it dark", or a file."""

import json
import re

from quiesce.contracts.messages import Block, Image, Text, ToolCall, ToolResult
from quiesce.contracts.model import Request

_THANKS = "Thank you for your patience, and do write again if there is anything else that I can do."
_CLAUSE = "{}. An order may be sent back within {} days if it is unused, and we then pay it back in full."
_TERMS = "\n\n".join(_CLAUSE.format(number, 10 + number) for number in range(1, 100))  # long enough to stop or edit


def reply(request: Request) -> str | list[Block]:
    prompt = next(each for each in reversed(request.messages) if each.role == "user" and not _results(each.content))
    said = prompt.text.lower()
    tools = {tool.name for tool in request.tools}
    orders = [int(number) for number in re.findall(r"order (\d+)", said)]
    theme = re.search(r"\b(dark|light)\b", said)
    outcomes = [*filter(None, map(_outcome, _results(request.messages[-1].content)))]
    if outcomes:
        return " ".join([*outcomes, _THANKS])
    if orders and "refund" not in said:
        return [ToolCall("", "find_order", {"number": number}) for number in orders]
    if orders and "refund" not in tools:
        return [Text("Billing will help you with that."), ToolCall("", "transfer_to_billing")]
    if orders:
        refunds = [{"order": number, "reason": prompt.text[:200]} for number in orders]
        return [Text("Let me refund that."), *(ToolCall("", "refund", {"request": each}) for each in refunds)]
    if theme and "set_theme" in tools:
        return [ToolCall("", "set_theme", {"theme": theme[1]})]
    if "terms" in said:
        return _TERMS
    files = [block.name for block in prompt.content if isinstance(block, Image)]
    files += re.findall(r'The file "(.*)":', prompt.text)
    if files:
        return f"Thank you, I have {' and '.join(files)}."
    return 'Ask me "Where is order 7?" or "Refund order 7".'


def _outcome(result: ToolResult) -> str | None:
    """None for a hand-off, after which the next agent goes on."""
    text = str(result.content)
    if result.is_error:
        return f"I am sorry, that did not work: {text}."
    if text.startswith("{"):
        return "Order {number}, your {item} at {euros} euros, is {status}.".format(**json.loads(text))
    return text if text.startswith("The page") else None


def _results(blocks: list[Block]) -> list[ToolResult]:
    return [block for block in blocks if isinstance(block, ToolResult)]
