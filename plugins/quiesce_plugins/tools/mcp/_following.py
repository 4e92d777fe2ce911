"""Following the turn of a client's call, which may outlast the request that began it, and this process too."""

import base64
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import anyio
import msgspec
from mcp import MCPError, types

from quiesce import Committed, Failed, InvalidInput, Kernel, Output, Stream, admin
from quiesce.contracts import outputs
from quiesce.contracts.control import Approvals, Question

_LOOK = 0.1
_HEARTBEAT = 5.0
_NOTHING: dict[str, Any] = {"type": "object", "properties": {}}
_TEXT = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


class Ticket(msgspec.Struct, array_like=True):
    """What a client holds of its call, as a task's id or a request's state. The server keeps nothing."""

    session: str
    turn: str
    is_agent: bool
    created: float
    shown: list[str] = []  # the questions that the client has seen
    polls: int = 0

    @property
    def text(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()


class Progress:
    """Tells the client what its call is doing. Many clients go on waiting only while they hear something."""

    def __init__(self, report: Callable[[float, float | None, str | None], Awaitable[None]]) -> None:
        self._report = report
        self._count = 0
        self._message = "working"
        self._at = anyio.current_time()

    async def say(self, message: str | None = None) -> None:
        if message not in (None, self._message) or anyio.current_time() > self._at + _HEARTBEAT:
            self._count = self._count + 1
            self._message = message or self._message
            self._at = anyio.current_time()
            await self._report(self._count, None, self._message)

    async def show(self, output: Output) -> None:
        if output.kind == outputs.PROGRESS:
            await self.say(str(output.data))
        elif output.kind == outputs.TOOL_CALL and isinstance(output.data, dict):
            await self.say(f"calling {output.data.get('name')}")


class Follower:
    def __init__(self, kernel: Kernel, scope: str | None, client_approves: bool) -> None:
        self._kernel = kernel
        self._scope = scope
        self._client_approves = client_approves
        self.prefix = f"mcp/{scope or ''}/"  # of its sessions, so that a client cannot read or join any other

    async def ticket(self, text: str) -> Ticket:
        with suppress(ValueError):
            ticket = msgspec.json.decode(base64.urlsafe_b64decode(text), type=Ticket)
            status = await admin.session_status(self._kernel, ticket.session)
            if ticket.session.startswith(self.prefix) and status.state != "empty" and status.scope == self._scope:
                return ticket
        raise MCPError(types.INVALID_PARAMS, "there is no such call, or it has been removed")

    def follow(self, ticket: Ticket) -> AbstractAsyncContextManager[Stream]:
        return self._kernel.follow(ticket.session, ticket.turn, through_waits=True)

    async def look(self, stream: Stream, progress: Progress | None = None) -> Committed | Failed | list[Question]:
        """Wait a moment for the turn's ending. Without one, give what it waits for a person to answer."""
        for update in await stream.take(_LOOK):
            if isinstance(update, Committed | Failed):
                return update
            if progress and isinstance(update, Output):
                await progress.show(update)
        desk = self._kernel.mounts.services(Approvals).get("approvals")
        questions = await desk.pending(stream.session) if desk and await stream.waiting_for() else []
        if progress:
            await progress.say(waiting_for(questions[0]) if questions else None)
        return questions

    async def cancel(self, ticket: Ticket) -> bool:
        with anyio.move_on_after(5, shield=True):
            return await self._kernel.cancel(ticket.session, ticket.turn)
        return False

    def is_for_client(self, question: Question) -> bool:
        """Whoever holds the client is not thereby the one whom `[permissions]` means to ask."""
        return question.kind == "question" or (question.kind == "approval" and self._client_approves)

    def elicitation(self, question: Question) -> types.ElicitRequestFormParams:
        if not self.is_for_client(question):
            message = f"{waiting_for(question)} Accept to go on waiting, or decline to withdraw it."
            form = _NOTHING
        elif question.kind == "approval":
            message = f"Allow {question.tool} {msgspec.json.encode(question.args).decode()}?"
            form = _NOTHING
        else:
            message = str(question.args.get("question"))
            form = question.args.get("form", _TEXT)
        return types.ElicitRequestFormParams(message=message, requested_schema=form)

    async def answer(self, ticket: Ticket, responses: Mapping[str, Any]) -> None:
        """Only a question of this call's own session can be answered."""
        for desk in self._kernel.mounts.services(Approvals).values():
            for question in await desk.pending(ticket.session):
                response = responses.get(question.id)
                if isinstance(response, types.ElicitResult):
                    with suppress(InvalidInput):  # someone else has answered
                        await self._answer(desk, question, response)

    async def _answer(self, desk: Approvals, question: Question, response: types.ElicitResult) -> None:
        if not self.is_for_client(question):
            if response.action == "decline" and question.kind == "approval":
                await desk.answer(question.id, False, by="the MCP client")
            return
        content = response.content or {}
        answer = None if question.kind == "approval" else content if "form" in question.args else content.get("answer")
        await desk.answer(question.id, response.action == "accept", by="the MCP client", answer=answer)


def waiting_for(question: Question) -> str:
    what = "approval" if question.kind == "approval" else "an answer to"
    return f'"{question.tool}" awaits {what} {question.id}, which the user can give with `quiesce approvals`.'
