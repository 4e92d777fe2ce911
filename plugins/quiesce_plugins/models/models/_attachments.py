"""Going on without the attachments that a model refuses, for a caller that keeps no conversation in a log."""

import logging

import msgspec

from quiesce.contracts.compaction import Compaction
from quiesce.contracts.messages import Message, ToolResult
from quiesce.contracts.model import Listener, Model, Reply, Request
from quiesce.shared.refusals import Conversation, LeftOut, reply_despite_refusals


async def reply_despite_attachments(model: Model, request: Request, listener: Listener) -> Reply:
    async def send(messages: list[Message], is_probe: bool) -> Reply:
        if messages is request.messages:
            return await model.reply(request, listener)
        isolated = request.isolated or is_probe
        return await model.reply(msgspec.structs.replace(request, messages=messages, isolated=isolated), listener)

    prompt = next((message.content for message in reversed(request.messages) if _is_prompt(message)), [])
    is_typed = request.output_schema is not None
    conversation = Conversation(request.messages, prompt, _warn, needs_whole_prompt=is_typed, is_kept=False)
    return await reply_despite_refusals(send, conversation)


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not any(isinstance(block, ToolResult) for block in message.content)


def _warn(change: LeftOut | Compaction) -> None:
    if isinstance(change, LeftOut):
        logging.getLogger("quiesce").warning("%s", change.notice)
