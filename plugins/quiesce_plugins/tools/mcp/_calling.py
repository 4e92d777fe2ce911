"""One call to a server's tool, through as many rounds as the server has questions.

Since 2026 a server ends the request to ask, and is sent another with the answer. Before, it asked while the request
stayed open. Either way the turn parks meanwhile. If the server has forgotten the exchange by then, the call is made
anew, and a question that comes again gets the answer that it already has.
"""

from functools import partial
from typing import Any, Literal

import anyio
import msgspec
from mcp import Client, types
from mcp.shared.exceptions import UrlElicitationRequiredError

from quiesce import CallError, Turn, convert

from ._forms import ask
from ._pending import Pending, Question
from ._servers import Servers

_ROUNDS = 100
_BETWEEN_POLLS = 0.25


class _Note(msgspec.Struct):
    """Where the exchange stands. Questions are named by their place in `asked`."""

    asked: list[dict[str, Any]] = []
    spare: list[int] = []  # those whose answers the server has forgotten
    open: dict[str, int] = {}  # by the server's key
    by: Literal["result", "request", "error"] = "result"  # how it asked
    state: str | None = None


class Exchange:
    def __init__(self, turn: Turn, servers: Servers, server: str, tool: str, args: dict[str, Any], effect: str) -> None:
        self._turn = turn
        self._servers = servers
        self._server = server
        self._tool = tool
        self._args = args
        self._effect = effect
        self._note: _Note = convert(turn.paused or {}, _Note)
        self._answers: list[types.ElicitResult] = []

    async def result(self) -> types.CallToolResult:
        result = None if self._turn.paused else await self._send()
        for _ in range(_ROUNDS):
            if result is not None:
                return result
            await self._get_answers()
            result = await self._go_on()
        raise CallError(f'MCP server "{self._server}" gave no result in {_ROUNDS} rounds', retry=False)

    async def _get_answers(self) -> None:
        """After a park all are asked again, in their order, and the journal answers the earlier ones."""
        unanswered = self._note.asked[len(self._answers) :]
        if unanswered:
            async with self._turn.pause(msgspec.to_builtins(self._note)):
                for question in unanswered:
                    self._answers.append(await ask(self._turn, self._server, self._tool, question))
        elif not self._note.open:
            await anyio.sleep(_BETWEEN_POLLS)

    async def _go_on(self) -> types.CallToolResult | None:
        note = self._note
        answers = {key: self._answers[place] for key, place in note.open.items()}
        if note.by == "error":
            return await self._send_anew(answers)
        if note.by == "result":
            try:
                return await self._send(answers, note.state)
            except CallError as error:
                if error.code != "invalid" or note.state is None:
                    raise
        elif pending := self._servers.take(self._turn.idempotency_key):
            if pending.is_asking:
                pending.answer(answers[""])
                return await self._follow(pending)
            if pending.outcome is None:  # the server has stopped waiting, and gone on
                return await self._follow(pending)
            if isinstance(pending.outcome, types.CallToolResult) and not pending.outcome.is_error:
                return pending.outcome
        note.spare = [*range(len(note.asked))]
        return await self._send_anew(answers)

    async def _send_anew(self, answers: dict[str, types.ElicitResult]) -> types.CallToolResult | None:
        """Never after a refusal: the server might not ask a second time."""
        if any(answer.action != "accept" for answer in answers.values()):
            raise CallError(f'MCP server "{self._server}" asked for something that the user did not give', retry=False)
        return await self._send()

    async def _send(self, answers: Any = None, state: str | None = None) -> types.CallToolResult | None:
        async def send(client: Client) -> Any:
            return await client.session.call_tool(
                self._tool, self._args, input_responses=answers or None, request_state=state, allow_input_required=True
            )

        connection = self._servers.connection(self._server, self._turn.scope)
        pending = Pending(self._turn.session)
        self._servers.start(pending.run, partial(connection.request, send, pending, self._effect))
        return await self._follow(pending)

    async def _follow(self, pending: Pending) -> types.CallToolResult | None:
        """The result or, having noted what the server asks, None."""
        try:
            step = await pending.step()
        except UrlElicitationRequiredError as error:
            self._open("error", {str(at): each for at, each in enumerate(error.elicitations)})
            return None
        if isinstance(step, types.CallToolResult):
            return step
        if isinstance(step, types.InputRequiredResult):
            self._open("result", self._questions_in(step), step.request_state)
        else:
            self._servers.hold(self._turn.idempotency_key, pending)
            self._open("request", {"": step})
        return None

    def _questions_in(self, result: types.InputRequiredResult) -> dict[str, Question]:
        questions = {}
        for key, request in (result.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise CallError(
                    f'MCP server "{self._server}" needs {request.method}, which is not offered', retry=False
                )
            questions[key] = request.params
        return questions

    def _open(
        self, by: Literal["result", "request", "error"], questions: dict[str, Question], state: str | None = None
    ) -> None:
        note = self._note
        note.by = by
        note.state = state
        note.open = {}
        for key, params in questions.items():
            shown = {"message", "requested_schema", "url"}
            question = params.model_dump(mode="json", include=shown, exclude_none=True)
            known = [place for place in note.spare if note.asked[place] == question]
            if known:
                note.spare.remove(known[0])
                note.open[key] = known[0]
            else:
                note.open[key] = len(note.asked)
                note.asked.append(question)
