"""Bringing a call's questions and its result to the client, by the best means that the client has."""

import math
from typing import Any

import anyio
import msgspec
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext

from quiesce import Committed, Failed, Stream
from quiesce.contracts.control import Question

from ._content import error_result, result_of
from ._following import Follower, Progress, Ticket, waiting_for
from ._tasks import EXTENSION, as_task

_BEFORE_A_TASK = 1.0  # seconds for which a call may still be answered at once
_A_POLL = 20.0
_POLLS = 8  # the SDKs give up after ten rounds


class Answering:
    """One request of a call."""

    def __init__(self, follower: Follower, context: ServerRequestContext[Any], ticket: Ticket) -> None:
        self._follower = follower
        self._context = context
        self._ticket = ticket
        has = context.session.client_capabilities or types.ClientCapabilities()
        self._is_modern = context.protocol_version >= "2026"
        self._has_tasks = self._is_modern and EXTENSION in (has.extensions or {})
        self._has_forms = has.elicitation is not None and (has.elicitation.form is not None or not has.elicitation.url)
        self._has_progress = "progress_token" in (context.meta or {})

    async def response(self, stream: Stream) -> Any:
        response = None
        try:
            async with anyio.create_task_group() as self._asking:
                response = await self._wait(stream)
                self._asking.cancel_scope.cancel()
            return response
        finally:
            if response is None:  # the client gave up
                await self._follower.cancel(self._ticket)

    async def _wait(self, stream: Stream) -> Any:
        ticket = self._ticket
        progress = Progress(self._context.session.report_progress)
        began = anyio.current_time()
        while not isinstance(found := await self._follower.look(stream, progress), Committed | Failed):
            waited = anyio.current_time() - began
            if self._has_tasks and (found or waited > _BEFORE_A_TASK):
                return as_task(ticket, "working") | {"resultType": "task"}
            if self._has_forms and (new := [question for question in found if question.id not in ticket.shown]):
                ticket.shown = [*ticket.shown, *(question.id for question in new)]
                if self._is_modern:
                    return self._input_required(new)
                for question in new:
                    self._asking.start_soon(self._elicit, question)
            if found and waited >= self._patience():
                return self._come_back(found[0])
        return result_of(found, ticket.is_agent)

    def _patience(self) -> float:
        """How long this request can stay open for a person, who may take longer than any client waits in silence."""
        if self._has_progress or (self._has_forms and not self._is_modern):
            return math.inf
        return _A_POLL if self._is_modern else 0

    def _come_back(self, question: Question) -> Any:
        if self._is_modern and self._ticket.polls + len(self._ticket.shown) < _POLLS:
            polled = msgspec.structs.replace(self._ticket, polls=self._ticket.polls + 1)
            return types.InputRequiredResult(request_state=polled.text)
        advice = f"Do not call it again. It will go on then, and `quiesce log {self._ticket.session}` will show it."
        return error_result(f"{waiting_for(question)} {advice}")

    def _input_required(self, questions: list[Question]) -> types.InputRequiredResult:
        requests: Any = {each.id: types.ElicitRequest(params=self._follower.elicitation(each)) for each in questions}
        return types.InputRequiredResult(input_requests=requests, request_state=self._ticket.text)

    async def _elicit(self, question: Question) -> None:
        asked = self._follower.elicitation(question)
        try:
            response = await self._context.session.elicit_form(
                asked.message, asked.requested_schema, self._context.request_id
            )
        except (MCPError, ValueError):
            self._has_forms = False
        else:
            await self._follower.answer(self._ticket, {question.id: response})
