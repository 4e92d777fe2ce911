"""The body of a request, and what can be changed in one that the API refused."""

import copy
import re

from quiesce.contracts.model import Request
from quiesce.shared.backends import Conversations, WireTools

from ._messages import Json, ending_in, is_thinking, text, to_wire
from ._schemas import output_schema
from ._settings import Settings

_LOOKBACK = 20  # how many blocks before a breakpoint the API looks for a cached prefix
_BLOCK_PATH = re.compile(r"messages\.(\d+)\.content\.(\d+)(?:(?:\.tool_result)?\.content\.(\d+))?")


def build(
    request: Request, tools: WireTools, settings: Settings, conversations: Conversations[Json], enforce: bool = True
) -> Json:
    """The parameters that asking for a reply and counting tokens have in common."""
    output: Json = {"effort": settings.effort} if settings.effort else {}
    if enforce and request.output_schema is not None and (enforced := output_schema(request.output_schema)):
        output["format"] = {"type": "json_schema", "schema": enforced}
    instructions = request.instructions if "format" in output else request.instructions_with_schema()
    messages = to_wire(tools.aliased(request.messages), conversations)
    body: Json = {
        "model": settings.model,
        "tools": [{"name": t.name, "description": t.description, "input_schema": t.input_schema} for t in tools.specs],
        "system": [text(instructions)] if instructions.strip() else [],
        "messages": messages,
    }
    body |= {"output_config": output, "thinking": _thinking(settings, messages)}
    if settings.cache and not request.isolated:
        _mark_for_caching(body, {"type": "ephemeral", **({"ttl": "1h"} if settings.cache == "1h" else {})})
    return {key: value for key, value in body.items() if value}


def _thinking(settings: Settings, messages: list[Json]) -> Json | None:
    # Some models show none of their thinking unless a summary is asked for.
    if settings.thinking == "adaptive":
        return {"type": "adaptive", "display": "summarized"}
    if not isinstance(settings.thinking, int):
        return {"type": settings.thinking} if settings.thinking else None
    budget = {"type": "enabled", "budget_tokens": settings.thinking, "display": "summarized"}
    return None if _began_without_thinking(messages) else budget


def _began_without_thinking(messages: list[Json]) -> bool:
    """A thinking budget is refused in the middle of a run of tool calls that began without one."""
    opening = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            opening = message["content"][0]
        elif message["content"][0].get("type") != "tool_result":
            break
    return opening is not None and not is_thinking(opening)


def _mark_for_caching(body: Json, marker: Json) -> None:
    """One entry for the tools and instructions, which sessions share, and one that follows the conversation's end."""
    body["cache_control"] = marker
    if shared := body["system"] or body["tools"]:
        shared[-1]["cache_control"] = marker
    messages = body["messages"]
    if len(messages) > 2 and sum(len(message["content"]) for message in messages[-2:]) >= _LOOKBACK:
        messages[-3] = ending_in(messages[-3], cache_control=marker)  # where the last request ended


def mend(body: Json, complaint: str, paths: list[str]) -> bool:
    """Take out what only the API could find fault with, and say whether there was any.

    That is an image that it cannot read, or thinking whose signature does not hold for this model or conversation.
    """
    body["messages"], mended = copy.deepcopy(body["messages"]), False
    for found in filter(None, map(_BLOCK_PATH.match, paths or [complaint])):
        try:
            blocks, at = body["messages"][int(found[1])]["content"], int(found[2])
            if found[3]:
                blocks, at = blocks[at]["content"], int(found[3])
            block = blocks[at]
        except LookupError:
            continue
        if block.get("type") == "image":
            blocks[at], mended = text("[an image was left out: it is damaged, too large or out of reach]"), True
        elif is_thinking(block):
            _drop_thinking(body)
            return True
    return mended


def _drop_thinking(body: Json) -> None:
    for message in body["messages"]:
        message["content"] = [block for block in message["content"] if not is_thinking(block)]
    if body.get("thinking", {}).get("type") == "enabled" and _began_without_thinking(body["messages"]):
        del body["thinking"]
