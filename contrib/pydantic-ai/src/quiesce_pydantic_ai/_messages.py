"""Pydantic AI's messages beside ours."""

import base64
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as theirs
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, ModelResponse

from quiesce.contracts.messages import Block, Image, Message, Text, Thinking, ToolCall, ToolResult


class _Messages:
    name = "pydantic-ai"

    def to_ours(self, message: ModelMessage) -> Message | None:
        if isinstance(message, ModelResponse):
            return Message("assistant", [block for part in message.parts if (block := _replied(part))])
        blocks = [block for part in message.parts for block in _asked(part)]
        return Message("user", blocks) if blocks else None

    def from_ours(self, message: Message, called: dict[str, str]) -> list[ModelMessage]:
        if message.role == "assistant":
            calls = [theirs.ToolCallPart(call.name, call.arguments, call.id) for call in message.calls]
            parts: list[Any] = [theirs.TextPart(message.text), *calls] if message.text else calls
            return [ModelResponse(parts)] if parts else []
        parts = [_tool_return(block, called) for block in message.content if isinstance(block, ToolResult)]
        said = user_content(message.content)
        if said:
            parts.append(theirs.UserPromptPart(said))
        return [ModelRequest(parts)]

    def system_part(self, message: ModelMessage) -> ModelMessage | None:
        if isinstance(message, ModelResponse):
            return None
        parts = [part for part in message.parts if not _asked(part)]
        return replace(message, parts=parts) if parts else None

    def dump(self, messages: list[ModelMessage]) -> list[Any]:
        """Each request holds the instructions. They are stored only where they differ from the last one's."""
        dumped = []
        last = object()
        for whole in ModelMessagesTypeAdapter.dump_python(messages, mode="json"):
            dumped.append(message := {k: v for k, v in whole.items() if v is not None and k != "instructions"})
            if whole["kind"] == "request" and whole["instructions"] != last:
                message["instructions"] = last = whole["instructions"]
        return dumped

    def load(self, data: list[Any]) -> list[ModelMessage]:
        last = None
        for message in data:
            if message["kind"] == "request":
                last = message.setdefault("instructions", last)
        return ModelMessagesTypeAdapter.validate_python(data)


MESSAGES = _Messages()


def call_of(part: theirs.ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_call_id, part.tool_name, part.args_as_dict())


def user_content(blocks: list[Any]) -> Any:
    content = [
        _file(block) if isinstance(block, Image) else block.text for block in blocks if isinstance(block, Text | Image)
    ]
    return content[0] if len(content) == 1 and isinstance(content[0], str) else content


def _replied(part: theirs.ModelResponsePart) -> Block | None:
    if isinstance(part, theirs.TextPart):
        return Text(part.content)
    if isinstance(part, theirs.ThinkingPart):
        return Thinking(part.content)
    return call_of(part) if isinstance(part, theirs.ToolCallPart) else None


def _asked(part: theirs.ModelRequestPart) -> list[Block]:
    if isinstance(part, theirs.UserPromptPart):
        items = [part.content] if isinstance(part.content, str) else part.content
        return [block for item in items if (block := _said(item))]
    if isinstance(part, theirs.ToolReturnPart):
        text = part.model_response_str(wrap_if_error=False)
        files = [block for file in part.files if (block := _said(file))]
        return [ToolResult(part.tool_call_id, [Text(text), *files] if files else text, part.outcome != "success")]
    return []


def _said(item: Any) -> Text | Image | None:
    if isinstance(item, str):
        return Text(item)
    if isinstance(item, theirs.TextContent):
        return Text(item.content)
    if isinstance(item, theirs.BinaryContent):
        return Image(item.media_type, item.base64)
    return Image(url=item.url) if isinstance(item, theirs.FileUrl) else None


def _tool_return(result: ToolResult, called: dict[str, str]) -> theirs.ToolReturnPart:
    name = called.get(result.call_id, "unknown")
    content = user_content(result.parts)
    return theirs.ToolReturnPart(name, content, result.call_id, outcome="failed" if result.is_error else "success")


def _file(file: Image) -> theirs.UserContent:
    if file.data:
        return theirs.BinaryContent(base64.b64decode(file.data), media_type=file.media_type or "image/png")
    kind = theirs.DocumentUrl if file.is_document else theirs.ImageUrl
    return kind(file.url, media_type=file.media_type or None)
