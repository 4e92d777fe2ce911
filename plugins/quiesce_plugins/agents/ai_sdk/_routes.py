"""The AI SDK's UI message stream: what its clients ask for, and the stream of one answer."""

from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.responses import Response

from quiesce import InvalidInput
from quiesce.chat import AgentMessage, NotFound, Step, ToolUse
from quiesce.chat.protocols import Decision, Emit, Event, EventStream, Visit, file_from_url, growth
from quiesce.contracts.messages import Image, Text, ToolResult
from quiesce.shared.responses import json

from ._parts import Chunks, client_call_chunks, metadata, ui_message, with_distinct_ids

RETRACTED = "The answer has changed. Resume the stream to get it."
_STOPPED_EARLY = {"max_tokens": "length", "refusal": "content-filter"}
_FINISH_REASONS = {"committed": "stop", "waiting": "tool-calls", "failed": "error"}


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str = ""
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None

    @property
    def is_the_clients(self) -> bool:
        return bool(self.tool_call_id) and not self.provider_executed


class _Message(msgspec.Struct):
    role: str
    id: str | None = None
    parts: list[_Part] = []


class Body(msgspec.Struct, rename="camel"):
    id: str
    messages: list[_Message] = []
    message: _Message | None = None  # in place of them all
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: dict[str, dict[str, Any]] | None = None  # that run in the client, by name
    stream: bool = True


async def post(visit: Visit, agent: str) -> Response:
    body = await visit.body(Body)
    answer, held = await _take(visit, agent, body)
    if not body.stream:
        return json({"answer": answer}, 202)
    return _Telling(visit, body.id, answer, held=held).response()


async def _take(visit: Visit, agent: str, body: Body) -> tuple[str, _Message | None]:
    """Do what a request asks. Returns the id of the answer, and what the client holds of it."""
    sent = [*body.messages, *filter(None, [body.message])]
    declared = [{**tool, "name": name} for name, tool in (body.tools or {}).items()]
    options: dict[str, Any] = {"agent": agent, "context": visit.context(declared)}
    if body.trigger == "regenerate-message":
        return await _regenerate(visit, options, body, sent), None
    if not sent:
        raise InvalidInput("the body has no messages")
    held = next((each for each in sent if each.id and each.id == body.message_id), sent[-1])
    if held.role == "assistant":
        await _give_results(visit, body.id, [held], goes_on=False)
        return await _go_on(visit, body.id, held), held
    content = _content(sent[-1])
    with suppress(InvalidInput, HTTPException):  # an answer that was refused before must not bar each later message
        await visit.decide(await _decisions(visit, body.id, sent))
    if body.message_id and body.message_id == sent[-1].id:
        with suppress(NotFound):  # it never arrived
            await _check_it_is_the_users(visit, body.id, body.message_id)
            return await visit.conversations.edit(body.id, body.message_id, content, **options), None
    await _give_results(visit, body.id, sent, goes_on=True)
    return await visit.conversations.send(body.id, content, message_id=sent[-1].id, **options), None


async def _check_it_is_the_users(visit: Visit, id: str, message_id: str) -> None:
    """An app may correct an answer. A client that could would put its own words in the agent's mouth."""
    for message in await visit.conversations.messages(id, since=message_id, live=False):
        if message.id == message_id and isinstance(message, AgentMessage):
            raise InvalidInput("only a user's message can be edited: regenerate an answer instead")


async def _give_results(visit: Visit, id: str, sent: list[_Message], *, goes_on: bool) -> None:
    """Only a call that waits for the client takes a result from it."""
    parts = {(each.id, part.tool_call_id): part for each in sent for part in each.parts if part.is_the_clients}
    if not parts or not await visit.index.get(id):
        return
    answer = await visit.conversations.in_progress(id)
    if answer is None:
        return
    async with visit.conversations.follow(id, answer) as values:
        message = with_distinct_ids(await anext(values))
    for use in (use for step in message.steps for use in step.tools):
        part = parts.get((answer, use.call.id))
        if part is None or use.in_client is None:
            continue
        if part.state == "output-available":
            await visit.conversations.give_result(id, use.in_client, part.output)
        elif part.state == "output-error":
            await visit.conversations.give_result(id, use.in_client, part.error_text or "it failed", is_error=True)
        elif goes_on:
            await visit.pass_over(id, use.in_client)


async def resume(visit: Visit, chat: str) -> Response:
    """The answer in progress, or else the last one, if the client that asked for it did not get all of it."""
    answer = None
    with suppress(NotFound):
        named = visit.request.query_params.get("message")
        if named:
            answer = await _known(visit, chat, named)
        else:
            answer = await visit.conversations.in_progress(chat) or await _undelivered(visit, chat)
    return _Telling(visit, chat, answer, resumed=True).response() if answer else Response(status_code=204)


async def _known(visit: Visit, id: str, answer: str) -> str:
    """Raises `NotFound` while there is still time for a status."""
    async with visit.conversations.follow(id, answer):
        return answer


async def _undelivered(visit: Visit, id: str) -> str | None:
    for last in await visit.conversations.messages(id, limit=1, live=False):
        if isinstance(last, AgentMessage) and not last.imported and last.id != await visit.index.delivered(id):
            return last.id
    return None


async def _regenerate(visit: Visit, options: dict[str, Any], body: Body, sent: list[_Message]) -> str:
    """The client has dropped the answer, so its last message is the one to answer."""
    asking = sent[-1] if sent and sent[-1].role == "user" else None
    try:
        return await visit.conversations.regenerate(body.id, (asking and asking.id) or body.message_id, **options)
    except NotFound:
        if asking is None:
            raise
    return await visit.conversations.send(body.id, _content(asking), message_id=asking.id, **options)  # a retry


async def _go_on(visit: Visit, id: str, held: _Message) -> str:
    decisions = await _decisions(visit, id, [held])
    await visit.decide(decisions)
    for question, _, _ in decisions:
        return question.call[0] if question.call else question.turn
    with suppress(NotFound):  # it was answered before, or by someone else
        return await _known(visit, id, held.id or "")
    raise NotFound("the last message is not the user's, and answers no question that is open in this conversation")


async def _decisions(visit: Visit, id: str, sent: list[_Message]) -> list[Decision]:
    """Only the id and the verdict are taken from the client. The call is the one that was stored."""
    marked = [(part, part.approval) for message in sent for part in message.parts if part.approval]
    still_open = {question.id: question for question in await visit.conversations.questions(id)} if marked else {}
    decisions = []
    for part, approval in marked:
        question = still_open.get(approval.id)
        if question:
            if part.state == "approval-responded" and approval.approved is not None:
                decisions.append(Decision(question, approval.approved, approval.reason))
            elif part.state == "output-available" and question.kind == "question":
                decisions.append(Decision(question, True, part.output))
    return decisions


def _content(message: _Message) -> list[Text | Image]:
    if message.role != "user":
        raise InvalidInput(f'the last message must be the user\'s, and not of the role "{message.role:.40}"')
    content: list[Text | Image] = []
    for part in message.parts:
        if part.type == "text" and part.text.strip():
            content.append(Text(part.text))
        elif part.type == "file":
            content.append(file_from_url(part.url, part.media_type, part.filename or ""))
    if not content:
        raise InvalidInput('the message is empty: it needs a part of the type "text" or "file"')
    return content


class _Telling:
    """The stream of one answer. A client that goes on after an approval already has the start of it: `held`."""

    def __init__(self, visit: Visit, id: str, answer: str, *, held: _Message | None = None, resumed: bool = False):
        self._conversations = visit.conversations
        self._index = visit.index
        self._id = id
        self._answer = answer
        self._parts = held.parts if held else []
        self._resumed = resumed

    def response(self) -> Response:
        headers = {"x-vercel-ai-ui-message-stream": "v1"}
        return EventStream(self._tell, _error, headers=headers, ending=b"data: [DONE]\n\n")

    async def _tell(self, emit: Emit) -> None:
        chunks = Chunks()
        async with self._conversations.follow(self._id, self._answer) as values:
            first = message = with_distinct_ids(await anext(values))
            told = replace(first, steps=_steps_held(first, self._parts))
            await emit([{"type": "start", "messageId": first.id, "messageMetadata": metadata(first)}])
            while (changes := growth(told.steps, _despite_thinking(told, message))) is not None:
                events = [event for change in changes for event in chunks.of(change)]
                if (message.agent, message.status) != (told.agent, told.status):
                    events.append({"type": "message-metadata", "messageMetadata": metadata(message)})
                await emit(events)
                later = await anext(values, None)
                if later is None:
                    break
                told = message
                message = with_distinct_ids(later)
        await emit(chunks.close())
        if changes is not None:
            await emit(client_call_chunks(message))
        else:
            await emit([{"type": "data-retract", "transient": True, "data": {"message": ui_message(message)}}])
        await emit([await self._ending(message, whole=changes is not None, news=not (self._resumed and first.ended))])

    async def _ending(self, message: AgentMessage, *, whole: bool, news: bool) -> Event:
        """An old failure is no error of this request, or a client that resumes after each error would never rest."""
        if message.status == "cancelled" and news:
            return {"type": "abort"}
        if message.status == "failed" and news:
            return _error(message.error or "the turn failed")
        if not whole:  # the protocol cannot take text back, but a resumed stream starts the message afresh
            return _error(RETRACTED)
        if message.ended and not self._resumed:
            await self._index.note_delivered(self._id, message.id)
        reason = _STOPPED_EARLY.get(message.stop) or _FINISH_REASONS.get(message.status, "other")
        return {"type": "finish", "finishReason": reason, "messageMetadata": metadata(message)}


def _error(text: str) -> Event:
    return {"type": "error", "errorText": text}


def _despite_thinking(told: AgentMessage, message: AgentMessage) -> tuple[Step, ...]:
    """A provider may store its reasoning in other words than it streamed. That is not worth an error."""
    if not message.ended:
        return message.steps
    return tuple(
        replace(step, thinking=told.steps[at].thinking)
        if at < len(told.steps) and not step.thinking.startswith(told.steps[at].thinking)
        else step
        for at, step in enumerate(message.steps)
    )


def _steps_held(message: AgentMessage, parts: list[_Part]) -> tuple[Step, ...]:
    """What a client has of an answer: our own steps up to its last call, and then whatever it was streamed."""
    calls = {part.tool_call_id: part for part in parts if part.tool_call_id}
    known = [at for at, step in enumerate(message.steps) if any(use.call.id in calls for use in step.tools)]

    def held(use: ToolUse) -> ToolUse:
        part = calls.get(use.call.id)
        # The client's own result is sent back as it was stored, since another tab's may have come first.
        has_result = part is None or (part.state.startswith("output-") and part.provider_executed is not False)
        result: ToolResult | None = use.result if has_result else None
        was_asked = part and part.approval and use.question and part.approval.id == use.question.id
        return ToolUse(use.call, result, use.question if was_asked else None)

    steps = [replace(step, tools=tuple(map(held, step.tools))) for step in message.steps[: max(known, default=-1) + 1]]
    last_call = max((at for at, part in enumerate(parts) if part.tool_call_id), default=-1)
    later: list[Step] = []
    for part in parts[last_call + 1 :]:
        if part.type == "step-start":
            later.append(Step(message.agent))
        elif later and part.type in ("text", "reasoning"):
            later[-1] = replace(later[-1], **{"text" if part.type == "text" else "thinking": part.text})
    return (*steps, *later)
