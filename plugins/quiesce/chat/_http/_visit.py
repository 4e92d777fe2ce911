"""One request, once its caller is known."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from quiesce import InvalidInput, Kernel
from quiesce.contracts.client_tools import CLIENT_TOOLS, ClientCall
from quiesce.contracts.control import Question
from quiesce.lowlevel import trace_headers
from quiesce.shared.client_calls import read_client_tools
from quiesce.shared.responses import json_body

from .._conversations import Conversations
from .._desk import Desk
from .._index import Index
from ._caller import Caller

T = TypeVar("T")


class Decision(NamedTuple):
    question: Question
    approved: bool
    answer: Any = None


class Visit:
    def __init__(self, kernel: Kernel, caller: Caller, request: Request) -> None:
        self._desk = Desk(kernel)
        self.kernel = kernel
        self.caller = caller
        self.request = request
        self.conversations = Conversations(kernel, caller.scope, headers=trace_headers(request.headers))
        self.index = Index(kernel, caller.scope)

    async def body(self, kind: type[T]) -> T:
        """An empty one is read as `{}`."""
        headers = self.request.headers
        # A page of another site can send a form, plain text or nothing with the user's cookies, but not JSON.
        may_be_forged = "origin" in headers and headers.get("sec-fetch-site") != "same-origin"
        if may_be_forged and not headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "a page must send this request as application/json")
        body: T = await json_body(self.request, kind)
        return body

    def context(self, tools: Any) -> dict[str, Any]:
        """What goes with a message: the caller's context, and the tools that its client has declared."""
        declared = {CLIENT_TOOLS: msgspec.to_builtins(read_client_tools(tools))} if tools else {}
        return {**declared, **self.caller.context}

    async def pass_over(self, chat: str, call: ClientCall) -> None:
        """The client has seen this call, and sends a new message in place of its result."""
        said = "the user went on, and the client gave no result"
        await self.conversations.give_result(chat, call, said, is_error=True)

    async def open_question(self, id: str) -> Question:
        return await self.conversations.question(id)

    async def was_asked(self, chat: str, id: str) -> bool:
        asked = await self._desk.asked((await self.conversations.get(chat)).session, self.caller.scope)
        return any(question.id == id for question, _ in asked)

    def check(self, decisions: Iterable[Decision]) -> None:
        for question, approved, answer in decisions:
            if question.kind == "approval" and not self.caller.may_approve:
                raise HTTPException(403, "this caller may not approve or deny a call")
            if question.kind == "question" and approved and answer is None:
                raise InvalidInput(f'"{question.id}" is a question, so it needs an answer')

    async def decide(self, decisions: list[Decision]) -> None:
        """A client sends these again when it has missed the reply. The first to answer decides."""
        self.check(decisions)
        for question, approved, answer in decisions:
            with suppress(InvalidInput):
                await self.conversations.answer(question.id, approved, by=self.caller.name, answer=answer)
