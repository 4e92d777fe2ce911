"""What a message to an agent may hold: text, blocks, whole messages, or a revision of the conversation."""

import base64
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import msgspec

from quiesce import Event, InvalidInput, Permanent, Turn, convert
from quiesce.contracts.agent import PROMPT_OPTION, TRUSTED_OPTION, Answer
from quiesce.contracts.marking import NOTICE, mark, unmark
from quiesce.contracts.messages import Block, Image, Message, Text, ToolResult
from quiesce.lowlevel import decode_text

from .documents import document_type

__all__ = ["Revision", "delivered", "is_revision", "prompt_of", "read_prompt", "revision_in", "with_files_as_text"]

_ROLES = ("user", "assistant", "system", "developer", "tool")
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/x-yaml")
_TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".log", ".toml", ".yaml", ".yml")  # browsers mislabel these


class Revision(msgspec.Struct, frozen=True, tag="quiesce.revision"):
    """Takes the conversation back to before the turn that it `replaces`, and goes on with `messages`. The two are one
    turn, so neither happens without the other. `ids` are what an app calls the messages that it shows."""

    replaces: str
    messages: list[Message]
    ids: list[str] = []
    is_edit: bool = False  # a user has just written its last message


def is_revision(data: Any) -> bool:
    return isinstance(data, dict) and data.get("type") == Revision.__struct_config__.tag


def revision_in(data: Any) -> Revision | None:
    return convert(data, Revision) if is_revision(data) else None


def prompt_of(turn: Turn, event: Event) -> tuple[list[Message], Revision | None]:
    """The messages that start a turn, from a message or from an event."""
    template = turn.options.get(PROMPT_OPTION)
    if event.subject == "message" and not template:
        return [*map(with_files_as_text, read_prompt(event.data))], revision_in(event.data)
    marked: list[str] = []

    def as_data(text: str) -> str:
        if turn.options.get(TRUSTED_OPTION):
            return text
        marked.append(text)
        return mark(text)

    if not template and isinstance(event.data, str):
        text = as_data(event.data)
    else:
        text = event.render(template or "Event {subject}: {data}", as_data)
    if not unmark(text).strip():
        raise InvalidInput("the prompt is empty")
    return [Message("user", [Text(text), Text(NOTICE)] if marked else [Text(text)])], None


def delivered(answer: Answer, event: Event) -> Answer:
    """The sender of a message is shown that an answer is not whole. Nobody is for an event, so its turn fails."""
    if answer.shortfall and event.subject != "message":
        raise Permanent(answer.as_failure())
    return answer


def read_prompt(data: Any) -> list[Message]:
    """The messages that an event's data adds to a conversation. Data of any other shape is said as JSON."""
    items = data if isinstance(data, list) else [data]
    revision = revision_in(data)
    if revision:
        return _checked(revision.messages)
    if items and all(isinstance(item, dict) and item.get("role") in _ROLES and "content" in item for item in items):
        return _checked([*map(_message, items)])
    if items is data and items and all(isinstance(item, dict) and "type" in item for item in items):
        return [Message("user", _blocks(items, Text | Image))]
    text = data if isinstance(data, str | None) else msgspec.json.encode(data).decode()
    if not text or not unmark(text).strip():
        raise InvalidInput("the prompt is empty")
    return [Message("user", [Text(text)])]


def with_files_as_text(message: Message) -> Message:
    """Every model reads text, and few take a text file as a document."""
    if not any(map(_is_text_file, message.content)):
        return message
    return Message(message.role, [_as_text(block) if _is_text_file(block) else block for block in message.content])


def _message(item: dict[str, Any]) -> Message:
    if item["role"] in ("system", "developer"):
        raise InvalidInput(f'a history cannot hold a "{item["role"]}" message: make it the agent\'s instructions')
    if item["role"] == "tool" or item.get("tool_calls"):
        raise InvalidInput('a history holds calls and their results as "tool_call" and "tool_result" blocks')
    content = item["content"]
    if isinstance(content, str):
        return Message(item["role"], [Text(content)] if content.strip() else [])
    return Message(item["role"], _blocks(convert(content, list[dict[str, Any]]), Block))


def _checked(messages: list[Message]) -> list[Message]:
    """A provider refuses a call without its result, and would then refuse every later turn of the session."""
    messages = [message for message in messages if message.content]
    if not messages:
        raise InvalidInput("the prompt is empty")
    asked: list[str] = []
    for number, message in enumerate([*messages, Message("user", [])], 1):
        answered = [block.call_id for block in message.content if isinstance(block, ToolResult)]
        misplaced = message.calls if message.role == "user" else answered
        if misplaced or sorted(answered) != sorted(asked):
            raise InvalidInput(
                f"message {min(number, len(messages))} of the history does not fit: each call of an assistant's "
                "message needs one result, in the user's message that follows it"
            )
        asked = [call.id for call in message.calls]
    return messages


def _blocks(items: list[dict[str, Any]], kinds: Any) -> list[Block]:
    blocks: list[Block] = convert([_as_ours(item) for item in items], list[kinds])
    if any(isinstance(block, Image) and not (block.data or block.url) for block in blocks):
        raise InvalidInput('an image or a document in the prompt needs "data", in base64, or a "url"')
    return blocks


def _as_ours(item: dict[str, Any]) -> dict[str, Any]:
    """A block may be written as Anthropic's API has it."""
    source = item["source"] if isinstance(item.get("source"), dict) else {}
    block = source | item
    if block.get("type") != "document":
        return block
    if source.get("type") == "text":
        return {"type": "text", "text": source.get("data")}
    name = block.get("name") or block.get("title") or ""
    by_name = document_type(str(name)) or document_type(urlsplit(str(block.get("url", ""))).path)
    media_type = block.get("media_type") or by_name or "application/pdf"
    return block | {"type": "image", "name": name, "media_type": media_type}


def _is_text_file(block: Block) -> bool:
    if not isinstance(block, Image) or not block.data:
        return False
    labelled = block.media_type.lower().startswith(_TEXT_TYPES)
    return labelled or PurePosixPath(block.name).suffix.lower() in _TEXT_SUFFIXES


def _as_text(file: Any) -> Text:
    name = f'The file "{file.name}"' if file.name else "An attached file"
    try:
        data = base64.b64decode(file.data)
        return Text(f"\n\n{name}:\n{decode_text(data).encode().decode()}\n\n")
    except ValueError:
        raise InvalidInput(f"{name} is not UTF-8 text: save it as UTF-8") from None
