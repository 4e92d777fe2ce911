"""One server: connecting, following its tools, and connecting again."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import anyio
from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError, UrlElicitationRequiredError

from quiesce import CallError
from quiesce.contracts.effects import failure

from ._mending import Mender
from ._pending import InFlight, Pending
from ._settings import Server
from ._transport import Line, needs_login

T = TypeVar("T")

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_LOOK_FOR_LOGIN = 0.5
logger = logging.getLogger("quiesce")


async def every_page(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    items = []
    cursor = None
    seen = set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        page = await fetch(cursor=cursor)
        items += getattr(page, field)
        cursor = page.next_cursor or None
    return items


class Connection:
    def __init__(self, name: str, server: Server, line: Line) -> None:
        self.name = name
        self.server = server
        self.tools: list[types.Tool] = []
        self.capabilities = types.ServerCapabilities()
        self.tried = anyio.Event()
        self.problem = ""
        self.in_flight = InFlight()
        self.used_at = 0.0
        self._line = line
        self._warned: set[str] = set()
        self._client: Client | None = None  # None while it is down, or in doubt
        self._needs_login = False
        self._look = anyio.Event()  # asks for a new list of tools, or a new connection
        self._tried = anyio.Event()

    async def keep(self, on_listed: Callable[[], None]) -> None:
        pause = _FIRST_PAUSE
        while True:
            up = anyio.Event()
            try:
                await self._session(up, on_listed)
            except Exception as error:
                problem = f'MCP server "{self.name}" {"was lost" if up.is_set() else "did not start"}: '
                problem += await self._line.explain(error, self.server.start_timeout)
                if problem != self.problem:
                    logger.error("%s", problem)
                self._client = None
                self.problem = problem
                self._needs_login = needs_login(error)
            if up.is_set():
                pause = _FIRST_PAUSE  # calls that wait go on waiting, for the next connection
            else:
                self._look = anyio.Event()
                self._note_try()
            with anyio.move_on_after(_LONGEST_PAUSE if self._needs_login else pause):
                await (self._until_logged_in() if self._needs_login else self._look.wait())
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _until_logged_in(self) -> None:
        refused = await self._line.token()
        while not self._look.is_set() and await self._line.token() == refused:
            with anyio.move_on_after(_LOOK_FOR_LOGIN):
                await self._look.wait()

    def warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning('MCP server "%s": %s', self.name, problem)

    async def request(
        self, send: Callable[[Client], Awaitable[T]], pending: Pending, effect: str = "none", *, again: bool = True
    ) -> T:
        if self._client is None:
            self._look.set()
            await self._tried.wait()
        client = self._client
        if client is None:
            problem = self.problem or f'MCP server "{self.name}" is reconnecting'
            raise CallError(problem, code="unavailable", retry=not self._needs_login)
        try:
            with pending.flying(self.in_flight, self.server.timeout):
                return await send(client)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED:
                raise UrlElicitationRequiredError.from_error(error.error) from None
            if self._client is client:  # listing its tools shows whether the server or only this call has failed
                self._client = None
                self._look.set()
            if isinstance(error, SessionNotFoundError) and again:  # it restarted, and refused the call unread
                return await self.request(send, pending, effect, again=False)
            raise await self._failure(error, pending, effect) from None
        finally:
            self.used_at = anyio.current_time()

    async def _failure(self, error: Exception, pending: Pending, effect: str) -> CallError:
        message = f'MCP server "{self.name}" failed: {await self._line.explain(error, self.server.timeout)}'
        if pending.status >= 400:
            message += f" (HTTP {pending.status})"
        is_invalid = isinstance(error, MCPError) and error.code == types.INVALID_PARAMS
        code = "timeout" if isinstance(error, TimeoutError) else "invalid" if is_invalid else None
        return failure(message, effect, in_doubt=pending.is_in_doubt(error), retry=not needs_login(error), code=code)

    async def _session(self, up: anyio.Event, on_listed: Callable[[], None]) -> None:
        with anyio.fail_after(self.server.start_timeout) as limit:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(self._make_client(await self._line.open(stack, self._on_end)))
                tasks = await stack.enter_async_context(anyio.create_task_group())
                await tasks.start(self._follow, client)
                while True:
                    self._look = anyio.Event()
                    self.capabilities = client.server_capabilities
                    self.tools = await every_page(client.list_tools, "tools") if self.capabilities.tools else []
                    self._check_alive()
                    on_listed()
                    limit.deadline = math.inf
                    self._client = client
                    self.problem = ""
                    self._needs_login = False
                    up.set()
                    self._note_try()
                    await self._look.wait()
                    self._check_alive()
                    limit.deadline = anyio.current_time() + self.server.start_timeout

    def _check_alive(self) -> None:
        if self._line.has_ended:
            raise ConnectionError

    def _note_try(self) -> None:
        self._tried.set()
        self._tried = anyio.Event()
        self.tried.set()

    def _make_client(self, transport: Any) -> Client:
        return Client(
            transport,
            message_handler=self._on_message,
            elicitation_callback=self.in_flight.on_question,
            middleware=[Mender(self.warn, self._line.redact)],
            mode="legacy" if self.server.legacy or self.server.sse else "auto",
            cache=None,
            validate_tool_results=False,  # it would fetch a schema's references, and fail a call that has happened
        )

    def _on_end(self) -> None:
        self._client = None
        self._look.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._look.set()

    async def _follow(self, client: Client, *, task_status: Any) -> None:
        """Since 2026 a server tells of changes only on request; before that, unasked."""
        tools = client.server_capabilities.tools
        if not (tools and tools.list_changed) or client.protocol_version < "2026":
            task_status.started()
            return
        first = True
        while True:
            with suppress(Exception):  # the next listing shows whether the server is gone
                async with client.listen(tools_list_changed=True) as changes:
                    task_status.started() if first else self._look.set()
                    first = False
                    async for _ in changes:
                        self._look.set()
            if first:
                task_status.started()
                return
            await anyio.sleep(5 * _FIRST_PAUSE)
