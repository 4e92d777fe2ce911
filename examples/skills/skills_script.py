"""Stands in for a model. It knows of no skill: it searches with the prompt, and follows the best hit."""

import json
import re

from quiesce.contracts.messages import ToolCall, ToolResult
from quiesce.contracts.model import Request


def reply(request: Request) -> str | list[ToolCall]:
    prompt = next(message.text for message in reversed(request.messages) if message.role == "user" and message.text)
    last = request.messages[-1].content[0]
    if not isinstance(last, ToolResult):
        return [ToolCall("", "contextual_search", {"query": prompt})]
    if last.is_error:
        return str(last.content)
    for skill in json.loads(str(last.content))["hits"][:1]:
        form = re.search(r"```\n(.*?)\n```", skill["text"], re.DOTALL)
        filled = form[1].replace("WHAT", prompt.partition(": ")[2] or prompt) if form else skill["text"]
        return f"Following the skill {skill['name']}:\n\n{filled}"
    return "No skill fits that."
