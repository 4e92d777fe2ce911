"""Going on without the documents that a model refuses, since one in a log would end its session for good."""

import logging
import re

import msgspec

from quiesce import CallError
from quiesce.contracts.messages import Block, Image, Message, Text, ToolResult
from quiesce.contracts.model import Listener, Model, Reply, Request

# Servers that take no documents rarely say so: Ollama's words are "invalid message format".
_REFUSED = re.compile(r"\b(file|pdf|document)s?(\b|_)|content(\[\]\.| )?type|part type|message format", re.IGNORECASE)


async def reply_despite_documents(model: Model, request: Request, listener: Listener) -> Reply:
    """A document in the prompt itself is never left out, since the answer would be made up."""
    try:
        return await model.reply(request, listener)
    except CallError as error:
        was_refused = not error.retry or "status 50" in str(error)  # some local servers refuse with a 500 or a 501
        if error.code != "error" or not was_refused or not _REFUSED.search(str(error)):
            raise
        prompt = next((each for each in reversed(request.messages) if _is_prompt(each)), None)
        if attached := next(filter(_is_document, prompt.content if prompt else ()), None):
            raise CallError(f"the model cannot read {_named(attached)}: {error}", retry=error.retry) from None
        messages = [Message(each.role, [*map(_noted, each.content)]) for each in request.messages]
        if messages == request.messages:
            raise
        logging.getLogger("quiesce").warning("%s. Sending the request again without its documents.", error)
    return await model.reply(msgspec.structs.replace(request, messages=messages), listener)


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not any(isinstance(block, ToolResult) for block in message.content)


def _is_document(block: Block) -> bool:
    return isinstance(block, Image) and block.is_document


def _named(block: Block) -> str:
    return f'the document "{block.name}"' if isinstance(block, Image) and block.name else "a document"


def _note(document: Block) -> Text:
    return Text(f"[{_named(document)} was left out, since this model cannot read it]")


def _noted(block: Block) -> Block:
    if isinstance(block, ToolResult) and any(map(_is_document, block.parts)):
        return ToolResult(block.call_id, [_note(p) if _is_document(p) else p for p in block.parts], block.is_error)
    return _note(block) if _is_document(block) else block
