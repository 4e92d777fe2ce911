"""LangChain's messages beside ours."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, messages_from_dict
from pydantic_core import to_jsonable_python

from quiesce.contracts.messages import Block, Image, Message, Text, Thinking, ToolCall, ToolResult


class _Messages:
    name = "langchain"

    def to_ours(self, message: BaseMessage) -> Message | None:
        if isinstance(message, AIMessage):
            thinking: list[Block] = [Thinking(text)] if (text := thinking_in(message)) else []
            return Message("assistant", [*thinking, *_blocks(message), *map(call_of, message.tool_calls)])
        if isinstance(message, ToolMessage):
            content = message.content if isinstance(message.content, str) else _blocks(message)
            return Message("user", [ToolResult(message.tool_call_id, content, message.status == "error")])
        return Message("user", [*_blocks(message)]) if isinstance(message, HumanMessage) else None

    def from_ours(self, message: Message, called: dict[str, str]) -> list[BaseMessage]:
        if message.role == "assistant":
            calls = [{"id": call.id, "name": call.name, "args": call.arguments} for call in message.calls]
            return [AIMessage(message.text, tool_calls=calls)]
        results: list[BaseMessage] = [
            ToolMessage(
                _content(block.parts),
                tool_call_id=block.call_id,
                name=called.get(block.call_id),
                status="error" if block.is_error else "success",
            )
            for block in message.content
            if isinstance(block, ToolResult)
        ]
        content = _content([block for block in message.content if isinstance(block, Text | Image)])
        return [*results, HumanMessage(content)] if content else results

    def system_part(self, message: BaseMessage) -> BaseMessage | None:
        return None if isinstance(message, AIMessage | ToolMessage | HumanMessage) else message

    def dump(self, messages: list[BaseMessage]) -> list[Any]:
        kept = [{key: value for key, value in each if value or key == "content"} for each in messages]
        return [{"type": data["type"], "data": data} for data in to_jsonable_python(kept, fallback=str)]

    def load(self, data: list[Any]) -> list[BaseMessage]:
        return messages_from_dict(data)


MESSAGES = _Messages()


def call_of(call: Any) -> ToolCall:
    return ToolCall(call["id"] or "call", call["name"], call["args"])


def thinking_in(message: BaseMessage) -> str:
    if isinstance(message.content, str) and not message.additional_kwargs:
        return ""
    return "".join(block.get("reasoning", "") for block in message.content_blocks if block["type"] == "reasoning")


def _blocks(message: BaseMessage) -> list[Text | Image]:
    if isinstance(message.content, str):
        return [Text(message.content)] if message.content else []
    parts: list[Any] = message.content_blocks
    return [
        Text(part["text"])
        if part["type"] == "text"
        else Image(part.get("mime_type", ""), part.get("base64", ""), part.get("url", ""), part.get("filename", ""))
        for part in parts
        if part["type"] in ("text", "image", "file")
    ]


def _content(blocks: list[Text | Image]) -> Any:
    if len(blocks) == 1 and isinstance(blocks[0], Text):
        return blocks[0].text
    return [{"type": "text", "text": block.text} if isinstance(block, Text) else _file(block) for block in blocks]


def _file(file: Image) -> dict[str, Any]:
    known = {"mime_type": file.media_type, "base64": file.data, "url": file.url, "filename": file.name}
    return {"type": "file" if file.is_document else "image", **{key: value for key, value in known.items() if value}}
