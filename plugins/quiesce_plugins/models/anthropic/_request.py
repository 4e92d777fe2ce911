"""The body of a request."""

from quiesce.contracts.model import Request
from quiesce.shared.backends import Conversations, WireTools

from ._messages import Json, ending_in, text, to_wire
from ._schemas import output_schema
from ._settings import Settings
from ._thinking import began_without_thinking

_LOOKBACK = 20  # how many blocks before a breakpoint the API looks for a cached prefix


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
    return None if began_without_thinking(messages) else budget


def _mark_for_caching(body: Json, marker: Json) -> None:
    """One entry for the tools and instructions, which sessions share, and one that follows the conversation's end."""
    body["cache_control"] = marker
    shared = body["system"] or body["tools"]
    if shared:
        shared[-1]["cache_control"] = marker
    messages = body["messages"]
    if len(messages) > 2 and sum(len(message["content"]) for message in messages[-2:]) >= _LOOKBACK:
        messages[-3] = ending_in(messages[-3], cache_control=marker)  # where the last request ended
