"""Our blocks as Pydantic AI's parts, and back.

What a part holds beyond our block, such as a signature, is kept in an `Opaque` block that follows it.
"""

import base64
import secrets
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import messages as theirs

from quiesce.contracts.messages import Block, Image, Opaque, Text, Thinking, ToolCall, ToolResult
from quiesce.shared.backends import Answered, WireTools

_PART: TypeAdapter[theirs.ModelResponsePart] = TypeAdapter(theirs.ModelResponsePart)
_EXTRAS = ("id", "signature", "provider_details")


def to_blocks(response: theirs.ModelResponse, tools: WireTools, mark: str) -> list[Block]:
    blocks: list[Block] = []
    ids = {""}
    for part in response.parts:
        extras = {name: value for name in _EXTRAS if (value := getattr(part, name, None))}
        if isinstance(part, theirs.TextPart):
            if not (part.content or extras):
                continue
            blocks.append(Text(part.content))
        elif isinstance(part, theirs.ThinkingPart):
            blocks.append(Thinking(part.content, provider=mark))
        elif isinstance(part, theirs.ToolCallPart):
            ids.add(id := f"call_{secrets.token_hex(8)}" if part.tool_call_id in ids else part.tool_call_id)
            arguments = part.args if isinstance(part.args, str) else part.args_as_json_str()
            blocks.append(tools.call(id, part.tool_name, arguments))
        else:
            blocks.append(Opaque(mark, {"part": _PART.dump_python(part, mode="json")}))
            continue
        if extras or isinstance(part, theirs.ThinkingPart):
            kept = _PART.dump_python(part, mode="json", include={*extras, "provider_name", "part_kind"})
            blocks.append(Opaque(mark, {"extras": kept}))
    return blocks


def to_response(mark: str, provider_name: str, blocks: list[Block]) -> list[theirs.ModelMessage]:
    parts: list[Any] = []
    own = False
    for block in blocks:
        if isinstance(block, Text):
            parts.append(theirs.TextPart(block.text))
        elif isinstance(block, ToolCall):
            parts.append(theirs.ToolCallPart(block.name, block.arguments, block.id))
        elif isinstance(block, Thinking) and block.provider == mark:
            parts.append(theirs.ThinkingPart(block.text))
        elif isinstance(block, Opaque) and block.provider == mark:
            own = True
            if "part" in block.block:
                parts.append(_PART.validate_python(block.block["part"]))
            elif parts and parts[-1].part_kind == block.block["extras"]["part_kind"]:
                parts[-1] = replace(parts[-1], **block.block["extras"])
    parts = [part for part in parts if not _is_blank(part)]
    if all(isinstance(part, theirs.ThinkingPart) for part in parts):
        return []
    return [theirs.ModelResponse(parts, provider_name=provider_name if own else None)]


def _is_blank(part: theirs.ModelResponsePart) -> bool:
    return isinstance(part, theirs.TextPart) and not (part.content.strip() or part.provider_details)


def to_request(answered: Answered, blocks: list[Block]) -> list[theirs.ModelMessage]:
    parts: list[theirs.ModelRequestPart] = [_tool_return(call, result) for call, result in answered]
    said = [block for block in blocks if isinstance(block, Image) or (isinstance(block, Text) and block.text.strip())]
    if said or not parts:
        parts.append(theirs.UserPromptPart(_content(said) or "[no text]"))
    return [theirs.ModelRequest(parts)]


def _tool_return(call: ToolCall, result: ToolResult) -> theirs.ToolReturnPart:
    content = _content(result.parts) or "[no output]"
    return theirs.ToolReturnPart(call.name, content, call.id, outcome="failed" if result.is_error else "success")


def _content(parts: list[Text | Image]) -> Any:
    content = [part.text if isinstance(part, Text) else _media(part) for part in parts]
    return content[0] if len(content) == 1 and isinstance(content[0], str) else content


def _media(media: Image) -> theirs.UserContent:
    try:
        if media.data:
            return theirs.BinaryContent(base64.b64decode(media.data), media_type=media.media_type or "image/png")
        if media.url.startswith("data:"):
            return theirs.BinaryContent.from_data_uri(media.url)
    except ValueError:
        return "[a file was left out: it is not in base64]"
    kind = theirs.DocumentUrl if media.is_document else theirs.ImageUrl
    return kind(media.url, media_type=media.media_type or None)
