"""Values of a graph's state, and what tools return, as JSON."""

import base64
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from quiesce.adapters import Outcome
from quiesce.contracts.messages import ToolCall

from ._messages import MESSAGES

_SERIALIZER = JsonPlusSerializer()


def dump(value: Any) -> list[Any]:
    """Plain JSON stays readable, for hooks and people. Anything else is stored as a checkpointer would store it."""
    with suppress(TypeError, ValueError):
        plain = json.loads(json.dumps(value, allow_nan=False))
        if plain == value:
            return ["plain", plain]
    kind, data = _SERIALIZER.dumps_typed(value)
    return [kind, base64.b64encode(data).decode()]


def load(stored: list[Any]) -> Any:
    kind, data = stored
    return data if kind == "plain" else _SERIALIZER.loads_typed((kind, base64.b64decode(data)))


def outcome_of(result: Any, call: ToolCall) -> Outcome:
    if isinstance(result, ToolMessage) and result.artifact is None:
        return Outcome(result.content, result.status == "error", live=result)
    parts = result if isinstance(result, list) else [result]
    said = [message for part in parts for message in _messages_in(part) if isinstance(message, ToolMessage)]
    answer = next((message for message in said if message.tool_call_id == call.id), ToolMessage("", tool_call_id=""))
    return Outcome(answer.content, answer.status == "error", [*map(_dump_part, parts)], result)


def result_of(outcome: Outcome, call: ToolCall) -> Any:
    if outcome.live is not None:
        return outcome.live
    content = outcome.value if _is_content(outcome.value) else outcome.text
    if outcome.native is None:
        return ToolMessage(
            content, tool_call_id=call.id, name=call.name, status="error" if outcome.failed else "success"
        )
    parts = [*map(_load_part, outcome.native)]
    for message in (message for part in parts for message in _messages_in(part)):
        if isinstance(message, ToolMessage) and len(outcome.native) == 1:
            message.content, message.tool_call_id = content, call.id  # a model that is asked again makes new ids
    return parts[0] if len(parts) == 1 else parts


def _is_content(value: Any) -> bool:
    blocks = value if isinstance(value, list) else [None]
    return all(isinstance(block, str) or (isinstance(block, dict) and "type" in block) for block in blocks)


def _messages_in(part: ToolMessage | Command[Any]) -> list[BaseMessage]:
    if isinstance(part, ToolMessage):
        return [part]
    return convert_to_messages(part.update.get("messages", [])) if isinstance(part.update, dict) else []


def _dump_part(part: ToolMessage | Command[Any]) -> dict[str, Any]:
    messages = MESSAGES.dump(_messages_in(part))
    if isinstance(part, ToolMessage):
        return {"messages": messages}
    update = {key: value for key, value in part.update.items() if key != "messages"} if messages else part.update  # type: ignore[union-attr]
    return {"messages": messages, "update": dump(update), "goto": dump(part.goto or []), "graph": part.graph}


def _load_part(stored: dict[str, Any]) -> Any:
    messages = MESSAGES.load(stored["messages"])
    if "update" not in stored:
        return messages[0]
    command: Command[Any] = Command(graph=stored["graph"], update=load(stored["update"]), goto=load(stored["goto"]))
    return replace(command, update={**load(stored["update"]), "messages": messages}) if messages else command
