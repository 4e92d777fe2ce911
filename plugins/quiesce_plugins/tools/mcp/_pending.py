"""Requests in flight: what HTTP said of each, and the questions that a server from before 2026 asks meanwhile."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
from mcp import MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from quiesce.contracts.effects import leaves_doubt, was_sent

_HOLD = 3600.0  # seconds for which a request stays open while a person is asked
_IN_DOUBT = (types.PARSE_ERROR, types.REQUEST_TIMEOUT, types.CONNECTION_CLOSED, types.INTERNAL_ERROR)
_current: ContextVar["Pending | None"] = ContextVar("pending", default=None)  # the SDK's HTTP tasks inherit it

Question = types.ElicitRequestFormParams | types.ElicitRequestURLParams


class Pending:
    """One request. Only that of a tool's call has a `session`, and can be asked a question."""

    def __init__(self, session: str | None = None) -> None:
        self.session = session
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.outcome: Any = None  # its result or its error, once it has ended
        self._steps: asyncio.Queue[Any] = asyncio.Queue()
        self._answer: asyncio.Future[types.ElicitResult | None] | None = None
        self._life = anyio.CancelScope()
        self._limit = anyio.CancelScope()
        self._timeout = 0.0

    @property
    def is_asking(self) -> bool:
        return self._answer is not None and not self._answer.done()

    async def run(self, request: Callable[[], Awaitable[Any]]) -> None:
        outcome: Any = ConnectionError("the connection was closed")
        try:
            with self._life:
                outcome = await request()
        except Exception as error:
            outcome = error
        finally:
            self.outcome = outcome
            self.answer(None)
            self._steps.put_nowait(self.outcome)

    def cancel(self) -> None:
        self._life.cancel()

    async def step(self) -> Any:
        """The next question, or else the result. A caller that stops waiting cancels the request."""
        try:
            step = await self._steps.get()
        except BaseException:
            self.cancel()
            raise
        if isinstance(step, Exception):
            raise step
        return step

    @contextmanager
    def flying(self, in_flight: "InFlight", timeout: float) -> Iterator[None]:
        self.status, self._timeout, token = 0, timeout, _current.set(self)
        in_flight.append(self)
        try:
            with anyio.fail_after(timeout) as self._limit:
                yield
        finally:
            in_flight.remove(self)
            _current.reset(token)

    async def ask(self, question: Question) -> types.ElicitResult | None:
        self._answer = asyncio.get_running_loop().create_future()
        self._limit.deadline = anyio.current_time() + _HOLD
        self._steps.put_nowait(question)
        try:
            return await self._answer
        finally:
            self._limit.deadline = anyio.current_time() + self._timeout

    def answer(self, result: types.ElicitResult | None) -> None:
        if self._answer and self.is_asking:
            self._answer.set_result(result)

    def is_in_doubt(self, error: Exception) -> bool:
        if isinstance(error, SessionNotFoundError):
            return False
        if self.status >= 300:
            return leaves_doubt(self.status, self.headers)
        if not self.status and isinstance(error, OAuthError):
            return False
        if not self.status and isinstance(error.__cause__, httpx2.HTTPError):
            return was_sent(error.__cause__)
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            is_protocol = self.headers.get("content-type", "").startswith(("application/json", "text/event-stream"))
            return error.code in _IN_DOUBT or (self.status == 200 and not is_protocol)
        return True


async def note_response(response: httpx2.Response) -> None:
    """The SDK turns every HTTP error into the same one. After a success, what follows is about other messages."""
    pending = _current.get()
    if pending and response.request.method == "POST" and not 200 <= pending.status < 300:
        pending.status = response.status_code
        pending.headers = response.headers


class InFlight(list[Pending]):
    """The requests of one connection."""

    _unplaced = 0  # questions

    async def on_question(self, context: Any, params: Question) -> types.ElicitResult | types.ErrorData:
        """With no answer the server gets an error. Told that the user cancelled, it might go on without one."""
        pending = await self._asker()
        if pending is None or pending.session is None:
            return types.ErrorData(code=types.INVALID_REQUEST, message="the client cannot tell whom to ask")
        return await pending.ask(params) or types.ErrorData(code=types.INTERNAL_ERROR, message="nobody has answered")

    async def _asker(self) -> Pending | None:
        """Over stdio a question does not say which request it is part of. So wait until all the others have ended."""
        known = _current.get()
        self._unplaced += known is None
        try:
            while candidates := [each for each in self if known in (None, each)]:
                free = [each for each in candidates if not each.is_asking]
                if 0 < len(free) <= max(self._unplaced, 1):
                    return free[0] if len({each.session for each in free}) == 1 else None
                await anyio.sleep(0.02)
            return None
        finally:
            self._unplaced -= known is None
