"""AG-UI: what its clients ask for, and the run that brings their thread up to date."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from starlette.responses import Response

from quiesce import InvalidInput, convert
from quiesce.chat import AgentMessage, NotFound, UserMessage
from quiesce.chat.protocols import Decision, Emit, Event, EventStream, Visit, file_from_data, file_from_url, growth
from quiesce.contracts.agent import Answer
from quiesce.contracts.control import Question
from quiesce.contracts.messages import Image, Text

from ._messages import Json, Thread, ag_ui_messages, run_error, uses_by_id
from ._suggestions import is_for_suggestions, suggestions

_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_ANSWER = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class Body(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[Json]
    resume: list[_Resume] | None = None
    tools: list[Any] | None = None
    forwarded_props: Any = None


class _Source(msgspec.Struct, rename="camel"):
    type: Literal["data", "url"]
    value: str
    mime_type: str = ""


class _Part(msgspec.Struct, rename="camel"):
    type: Literal["text", "image", "document", "audio", "video", "binary"]
    text: str = ""
    source: _Source | None = None
    metadata: Any = None
    # Of a "binary" part, which clients before 1.0 send
    mime_type: str = ""
    data: str = ""
    url: str = ""
    filename: str = ""


class _Said(msgspec.Struct):
    id: str
    content: str | list[_Part]


async def post(visit: Visit, agent: str) -> Response:
    """With nothing new in it, a run is a reconnect."""
    body = await visit.body(Body)
    if is_for_suggestions(body.forwarded_props):
        ids = {"threadId": body.thread_id, "runId": body.run_id}
        return suggestions(visit, agent, ids, body.messages, body.tools or [])
    context = visit.context(body.tools)
    id = body.thread_id
    conversations = visit.conversations
    said = _said(body.messages[-1]) if body.messages and body.messages[-1].get("role") == "user" else None
    messages = await conversations.messages(id, live=False) if await visit.index.get(id) else []
    await visit.decide(await _decisions(visit, body))
    await _give_results(visit, body, said, messages)
    if said and (answer := await _ask(visit, {"agent": agent, "context": context}, body, said, messages)):
        # However far the turn has got by now, the client is to see it stream.
        messages = [
            AgentMessage(answer, "queued", agent) if each.id == answer else each
            for each in await conversations.messages(id, live=False)
        ]
    return EventStream(_Run(visit, body, messages).tell, run_error)


async def _give_results(
    visit: Visit, body: Body, said: UserMessage | None, messages: list[UserMessage | AgentMessage]
) -> None:
    """Only a call that waits for the client takes a result from it."""
    waiting = [each for each in messages if isinstance(each, AgentMessage) and each.client_calls]
    for answer in waiting:
        results = {str(each.get("toolCallId")): each for each in body.messages if each.get("role") == "tool"}
        held = {str(each.get("id")) for each in body.messages}
        goes_on = said is not None and all(each.id != said.id for each in messages)
        for id, use in uses_by_id(answer).items():
            if use.in_client and id in results:
                error = results[id].get("error")
                value = error or results[id].get("content", "")
                await visit.conversations.give_result(body.thread_id, use.in_client, value, is_error=bool(error))
            elif use.in_client and goes_on and id.rpartition("-call")[0] in held:
                await visit.pass_over(body.thread_id, use.in_client)


async def _ask(
    visit: Visit, options: dict[str, Any], body: Body, said: UserMessage, messages: list[UserMessage | AgentMessage]
) -> str | None:
    stored = next((each for each in messages if each.id == said.id), None)
    if not isinstance(stored, UserMessage):
        if any(said.id == shown["id"] for each in messages for shown in ag_ui_messages(each)):  # it joined a turn
            return None
        return await visit.conversations.send(body.thread_id, said.content, message_id=said.id, **options)
    if stored.content != said.content and ag_ui_messages(stored) != body.messages[-1:]:
        return await visit.conversations.edit(body.thread_id, said.id, said.content, **options)
    is_asked_for = isinstance(body.forwarded_props, dict) and body.forwarded_props.get("regenerate") is True
    if is_asked_for or _may_try_again(stored, messages):
        return await visit.conversations.regenerate(body.thread_id, said.id, **options)
    return None


def _may_try_again(asking: UserMessage, messages: list[UserMessage | AgentMessage]) -> bool:
    """A run after an error may be only a reconnect, so it must not repeat a call, or drop a later message."""
    answer = messages[-1]
    if not isinstance(answer, AgentMessage) or answer.status != "failed" or messages[-2:-1] != [asking]:
        return False
    return not any(step.tools for step in answer.steps)


def _said(message: Json) -> UserMessage:
    try:
        said: _Said = convert(message, _Said)
    except InvalidInput as error:
        raise InvalidInput(f"the last message does not fit its type: {error}") from None
    parts = [_Part("text", said.content)] if isinstance(said.content, str) else said.content
    content = [_block(part) for part in parts if part.type != "text" or part.text.strip()]
    if not content:
        raise InvalidInput("the message is empty")
    return UserMessage(said.id, content)


def _block(part: _Part) -> Text | Image:
    if part.type == "text":
        return Text(part.text)
    named = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    source = part.source or _Source("data" if part.data else "url", part.data or part.url, part.mime_type)
    media_type = source.mime_type or ("application/pdf" if part.type == "document" and not named else "")
    read = file_from_data if source.type == "data" else file_from_url
    return read(source.value, media_type, named if isinstance(named, str) else part.filename)


async def _decisions(visit: Visit, body: Body) -> list[Decision]:
    """A client must name each interrupt that it was given, also one that is over or that it may not answer."""
    if not body.resume:
        return []
    still_open = {question.id: question for question in await visit.conversations.questions(body.thread_id)}
    decisions = []
    for entry in body.resume:
        question = still_open.get(entry.interrupt_id)
        if question is None:
            if not await visit.was_asked(body.thread_id, entry.interrupt_id):
                raise NotFound(f'there is no interrupt "{entry.interrupt_id:.80}" in this thread')
        elif entry.status == "resolved":
            decisions.append(_decision(question, entry.payload))
        elif visit.caller.may_approve or question.kind == "question":
            decisions.append(Decision(question, False))
    return decisions


def _decision(question: Question, payload: Any) -> Decision:
    if question.kind == "question":
        return Decision(question, True, payload.get("answer") if isinstance(payload, dict) else payload)
    verdict = payload if isinstance(payload, dict) else {"approved": payload}
    if not isinstance(verdict.get("approved"), bool):
        raise InvalidInput(f'the payload for "{question.id}" needs "approved": true or false')
    if "editedArgs" in verdict:
        raise InvalidInput("an approval is for a call as it stands: deny it, and give the change as the reason")
    return Decision(question, verdict["approved"], verdict.get("reason"))


class _Run:
    """Follows each unfinished answer in turn, until all have ended or one needs a person or the client."""

    def __init__(self, visit: Visit, body: Body, messages: list[UserMessage | AgentMessage]) -> None:
        self._conversations = visit.conversations
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._messages = messages
        self._thread = Thread(body.messages)

    async def tell(self, emit: Emit) -> None:
        await emit([{"type": "RUN_STARTED", **self._ids}, *self._agree()])
        last = self._last_if_broken_off()
        for at, message in enumerate(self._messages):
            if isinstance(message, AgentMessage) and not message.ended:
                last = await self._follow(emit, at, message)
                if not last.ended:
                    break
                await emit(self._agree())
        await emit([*self._agree(), self._ending(last)])

    def _last_if_broken_off(self) -> AgentMessage | None:
        """A run that finds nothing to follow is no success if the thread ends without its answer."""
        for message in self._messages[-1:]:
            if isinstance(message, AgentMessage) and message.status in ("failed", "cancelled"):
                return message
        return None

    async def _follow(self, emit: Emit, at: int, told: AgentMessage) -> AgentMessage:
        async with self._conversations.follow(self._ids["threadId"], told.id) as values:
            async for message in values:
                self._messages[at] = message
                changes = growth(told.steps, message.steps)
                if changes is None:
                    await emit(self._agree(retracting=True))
                else:
                    await emit([event for change in changes for event in self._thread.of(message, change)])
                told = message
        return told

    def _agree(self, *, retracting: bool = False) -> list[Event]:
        shown = [each for message in self._messages for each in ag_ui_messages(message)]
        return self._thread.agree_on(shown, retracting=retracting)

    def _ending(self, last: AgentMessage | None) -> Event:
        if last and last.status == "failed":
            return run_error(last.error or "the turn failed")
        if last and (shortfall := Answer("", stop=last.stop).shortfall):  # the protocol has no outcome for it
            return {**run_error(shortfall), "code": last.stop}
        outcome: Json = {"type": "cancelled" if last and last.status == "cancelled" else "success"}
        uses = uses_by_id(last) if last else {}
        interrupts = [_interrupt(use.open_question, id) for id, use in uses.items() if use.open_question]
        in_client = [id for id, use in uses.items() if use.in_client]
        if interrupts:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        elif in_client:
            outcome = {"type": "success", "pendingToolCallIds": in_client}
        result = {"result": last.output} if last and last.output is not None else {}
        return {"type": "RUN_FINISHED", **self._ids, "outcome": outcome, **result}


def _interrupt(question: Question, call: str) -> Json:
    is_approval = question.kind == "approval"
    interrupt = {
        "id": question.id,
        "reason": "tool_call" if is_approval else "input_required",
        "message": f"Allow {question.tool}?" if is_approval else str(question.args.get("question", question.tool)),
        "toolCallId": call,
        "responseSchema": _APPROVAL if is_approval else _ANSWER,
        "metadata": {"tool": question.tool, "args": question.args},
    }
    with suppress(OverflowError, ValueError, OSError):  # it may never expire
        interrupt["expiresAt"] = datetime.fromtimestamp(question.expires, UTC).isoformat(timespec="seconds")
    return interrupt
