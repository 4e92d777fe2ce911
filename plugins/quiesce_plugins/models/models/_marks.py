"""A small model copies an event's text into a call together with the tags that mark it as data.

They are taken off here, before the reply is journaled, so that a resumed turn makes the very same call.
"""

import re
from typing import Any

import msgspec

from quiesce.contracts.marking import mark
from quiesce.contracts.messages import Message, ToolCall
from quiesce.contracts.model import Reply, Request

_OPENING = mark("\0").partition("\0")[0]
_MARKED = re.compile(mark("(.*?)"), re.DOTALL)


def without_copied_marks(reply: Reply, request: Request) -> Reply:
    """Only from text that a prompt holds just so, since a tool may well be given such tags on purpose."""
    if _OPENING not in msgspec.json.encode(reply.message.calls).decode():
        return reply
    prompts = "".join(message.text for message in request.messages if message.role == "user")

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(item) for key, item in value.items()}
        if isinstance(value, list):
            return [bare(item) for item in value]
        if isinstance(value, str):
            return _MARKED.sub(lambda found: found[1] if found[0] in prompts else found[0], value)
        return value

    content = [
        msgspec.structs.replace(block, arguments=bare(block.arguments)) if isinstance(block, ToolCall) else block
        for block in reply.message.content
    ]
    return Reply(Message("assistant", content), reply.stop)
