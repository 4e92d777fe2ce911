"""Running a mounted tool for a model, whether its agent is ours or another framework's."""

from typing import Any

import msgspec

from quiesce import CallError, InvalidInput, Tool, Turn, convert
from quiesce.contracts.context import ORIGIN, TOOL_CALL
from quiesce.contracts.messages import Image, Text, ToolCall, ToolResult
from quiesce.contracts.names import CALL_TOOL
from quiesce.contracts.tools import Lenience, Pager, for_model

__all__ = ["beside", "call_for_model", "content_of", "meant"]


def beside(turn: Turn, call: ToolCall) -> Turn:
    """A turn whose questions are shown beside the model's call. A child's stay beside the call that started it."""
    origin = turn.context.get(ORIGIN)
    if origin and origin["session"] != turn.session:
        return turn
    return turn.with_context(**{TOOL_CALL: (turn.id, call.id)})


def meant(name: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The tool and the arguments that a model's call stands for, if it reaches that tool through `call_tool`."""
    inner_name = arguments.get("name")
    inner_arguments = arguments.get("arguments") or {}
    if name == CALL_TOOL and isinstance(inner_name, str) and isinstance(inner_arguments, dict):
        return inner_name, inner_arguments
    return name, arguments


async def call_for_model(
    turn: Turn, tool: Tool, call: ToolCall, lenience: Lenience | None, pager: Pager | None
) -> ToolResult:
    """A failure is a result too. Give a `pager` only if the model can read a handle."""
    arguments = lenience.read(tool.input_schema, call.arguments) if lenience else call.arguments
    failed = False
    try:
        value = await for_model(beside(turn, call), tool).call(tool.name, arguments)
    except CallError as error:
        value = str(error)
        failed = True
    content = content_of(value)
    if pager and isinstance(content, str):
        content = await pager.page(turn, value, content)
    return ToolResult(call.id, content, failed)


def content_of(value: Any) -> str | list[Text | Image]:
    """A tool's value, as a model is given it."""
    if isinstance(value, str):
        return value
    if not isinstance(value, (list, dict)):
        return msgspec.json.encode(value).decode()
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) and item.get("type") == "image" for item in items):
        try:
            blocks: list[Text | Image] = convert(items, list[Text | Image])
            whole = msgspec.to_builtins(blocks) == items  # or it is the tool's own data, which only looks like an image
            if whole and all(isinstance(block, Text) or block.url or block.data for block in blocks):
                return blocks
        except InvalidInput:
            pass
    return msgspec.json.encode(value).decode()
