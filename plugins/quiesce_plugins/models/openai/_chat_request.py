"""A request in the form that Chat Completions takes."""

from functools import partial

from quiesce.contracts.messages import Block, Image, Message, Opaque, Text, Thinking, ToolCall
from quiesce.contracts.model import Request
from quiesce.shared.backends import Answered, Conversations, WireTools

from ._settings import Settings
from ._wire import LONGEST_ID, Json, address, as_json, file_name, result_text


def new_conversations(provider: str) -> Conversations[Json]:
    return Conversations(partial(_assistant, provider), _user, LONGEST_ID)


def build(request: Request, messages: list[Json], tools: WireTools, settings: Settings) -> Json:
    body: Json = {"model": settings.model, "stream": True, "stream_options": {"include_usage": True}}
    # The schema is said in words too, since some servers ignore the format, and others enforce it without showing it.
    instructions = request.instructions_with_schema().strip()
    body["messages"] = [{"role": "system", "content": instructions}, *messages] if instructions else messages
    if tools.specs:
        functions = [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in tools.specs]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    schema = settings.enforced_schema(request)
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if settings.max_tokens:  # OpenAI has renamed it, and other servers know only the old name
        body["max_completion_tokens" if settings.is_openai_or_azure() else "max_tokens"] = settings.max_tokens
    if settings.effort:
        body["reasoning_effort"] = settings.effort
    return body | settings.extra


def _assistant(provider: str, blocks: list[Block]) -> list[Json]:
    text = Message("assistant", blocks).text
    calls = list[Json]()
    notes = list[Json]()
    for block in blocks:
        if isinstance(block, ToolCall):
            function = {"name": block.name, "arguments": as_json(block.arguments)}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif isinstance(block, Opaque) and block.provider == provider:
            if "extra_content" not in block.block:
                notes.append(block.block)
            elif calls:
                calls[-1]["extra_content"] = block.block["extra_content"]
    if not (calls or text.strip()):
        return []
    thinking = "".join(block.text for block in blocks if isinstance(block, Thinking) and block.provider == provider)
    message = {"role": "assistant", "content": text, **_reasoning(thinking, text, notes)}
    return [{**message, "tool_calls": calls} if calls else message]


def _reasoning(thinking: str, text: str, notes: list[Json]) -> Json:
    """It goes back in the field that it came in, since a server may refuse any other."""
    details = [detail for note in notes for detail in note.get("reasoning_details", ())]
    if details:
        return {"reasoning_details": details}
    field = next((note["thinking_in"] for note in notes if "thinking_in" in note), None)
    if field == "content":
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
        return {"content": [thought, {"type": "text", "text": text}] if text else [thought]}
    return {field: thinking} if field else {}


def _user(answered: Answered, blocks: list[Block]) -> list[Json]:
    """A result holds only text, so its images and documents follow as the user's."""
    sent: list[Json] = [{"role": "tool", "tool_call_id": c.id, "content": result_text(r)} for c, r in answered]
    parts: list[Text | Image] = [part for _, result in answered for part in result.parts if isinstance(part, Image)]
    parts += [block for block in blocks if isinstance(block, (Text, Image))]
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) < len(parts):
        sent.append({"role": "user", "content": [*map(_part, parts)]})
    elif texts or not sent:
        sent.append({"role": "user", "content": "\n\n".join(texts) or "[no text]"})
    return sent


def _part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.is_document:
        return {"type": "file", "file": {"filename": file_name(part), "file_data": address(part)}}
    return {"type": "image_url", "image_url": {"url": address(part)}}
