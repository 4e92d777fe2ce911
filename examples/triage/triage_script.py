"""Stands in for a model, so that the demo needs no key. It picks a label by keywords."""

import json
import re

from quiesce.contracts.marking import unmark
from quiesce.contracts.messages import Block, ToolCall, ToolResult
from quiesce.contracts.model import Request

KEYWORDS = {"docs": r"readme|docs|spelling|typo", "bug": r"crash|error|fail|broken", "feature": r"add|support"}


def reply(request: Request) -> str | list[Block]:
    prompts = [at for at, message in enumerate(request.messages) if message.role == "user" and message.text]
    prompt, since = unmark(request.messages[prompts[-1]].text), request.messages[prompts[-1] + 1 :]
    heading, _, title = prompt.partition("\n")[0].partition(": ")
    number = int(heading.rpartition("#")[2])
    label = next((name for name, words in KEYWORDS.items() if re.search(words, prompt, re.IGNORECASE)), "question")
    results = [block.content for message in since for block in message.content if isinstance(block, ToolResult)]
    if not results:
        return [ToolCall("", "find_similar", {"label": label})]
    if len(results) == 1:
        return [
            ToolCall("", "file_ticket", {"ticket": {"number": number, "title": title, "label": label}}),
            ToolCall("", "tell_team", {"text": f"New {label} ticket: #{number} {title}"}),
        ]
    return f"Filed #{number} under {label}, beside {len(json.loads(str(results[0])))} similar, and told the team."
