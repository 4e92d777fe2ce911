"""One server: connecting, following its tools, and connecting again."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from quiesce import CallError, OutcomeUnknown
from quiesce.contracts.secrets import Secrets

from ._process import Child
from ._settings import Server

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_LONGEST_EVENT = 64 * 2**20
logger = logging.getLogger("quiesce")


async def every_page(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    items, cursor, seen = [], None, set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        page = await fetch(cursor=cursor)
        items += getattr(page, field)
        cursor = page.next_cursor or None
    return items


class Connection:
    def __init__(self, name: str, server: Server, root: Path, secrets: Secrets) -> None:
        self.name, self.server = name, server
        self.tools: list[types.Tool] = []
        self.capabilities = types.ServerCapabilities()
        self.tried = anyio.Event()
        self._root, self._secrets = root, secrets
        self._client: Client | None = None  # None while it is down, or in doubt
        self._child: Child | None = None
        self._problem = ""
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
                problem += self._explain(error, self.server.start_timeout)
                if problem != self._problem:
                    logger.error("%s", problem)
                self._client, self._problem = None, problem
            if up.is_set():
                pause = _FIRST_PAUSE  # calls that wait go on waiting, for the next connection
            else:
                self._look = anyio.Event()
                self._note_try()
            with anyio.move_on_after(pause):
                await self._look.wait()
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def request(self, send: Callable[[Client], Awaitable[T]], *, once: bool = False, again: bool = True) -> T:
        if self._client is None:
            self._look.set()
            await self._tried.wait()
        if (client := self._client) is None:
            raise CallError(self._problem or f'MCP server "{self.name}" is reconnecting', code="unavailable")
        try:
            with anyio.fail_after(self.server.timeout):
                return await send(client)
        except Exception as error:
            if self._client is client:  # listing its tools shows whether the server or only this call has failed
                self._client = None
                self._look.set()
            if isinstance(error, SessionNotFoundError) and again:  # it restarted, and refused the call unread
                return await self.request(send, once=once, again=False)
            message = f'MCP server "{self.name}" failed: {self._explain(error, self.server.timeout)}'
            if once and isinstance(error, (TimeoutError, ConnectionClosedError)):
                raise OutcomeUnknown(f"{message}; outcome unknown: it may have happened, or may still happen") from None
            raise CallError(message, code="timeout" if isinstance(error, TimeoutError) else None) from None

    async def _session(self, up: anyio.Event, on_listed: Callable[[], None]) -> None:
        self._child = None
        with anyio.fail_after(self.server.start_timeout) as limit:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(await self._make_client(stack))
                tasks = await stack.enter_async_context(anyio.create_task_group())
                await tasks.start(self._follow, client)
                while True:
                    self._look = anyio.Event()
                    self.capabilities = client.server_capabilities
                    self.tools = await every_page(client.list_tools, "tools") if self.capabilities.tools else []
                    self._check_alive()
                    on_listed()
                    limit.deadline, self._client, self._problem = math.inf, client, ""
                    up.set()
                    self._note_try()
                    await self._look.wait()
                    self._check_alive()
                    limit.deadline = anyio.current_time() + self.server.start_timeout

    def _check_alive(self) -> None:
        if self._child and self._child.ending:
            raise ConnectionError

    def _note_try(self) -> None:
        self._tried.set()
        self._tried = anyio.Event()
        self.tried.set()

    async def _make_client(self, stack: AsyncExitStack) -> Client:
        server, expand = self.server, self._secrets.expand
        if server.command:
            env = {name: expand(value) for name, value in server.env.items()}
            command = [*map(expand, [server.command, *server.args])]
            self._child = Child(command, env, self._root / expand(server.cwd), self._on_end)
            transport = self._child.transport()
        else:
            headers = {name: expand(value) for name, value in server.headers.items()}
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
            transport = streamable_http_client(
                expand(server.url or ""),
                http_client=http,
                max_sse_event_size=_LONGEST_EVENT,
                keep_open_on_network_error=True,
            )
        mode: Any = "legacy" if server.legacy else "auto"
        # The SDK's check of results would fetch a schema's references, and fail a call whose effect has happened.
        return Client(transport, message_handler=self._on_message, mode=mode, cache=None, validate_tool_results=False)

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

    def _explain(self, error: BaseException, timeout: float) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._child and self._child.ending:
            said = " ".join(self._secrets.redact(self._child.stderr.decode(errors="replace")).split())[-500:]
            return self._child.ending + (f" and said: {said}" if said else "")
        if isinstance(error, TimeoutError):
            return f"it did not answer within {timeout:g} s"
        cause = error.__cause__ if isinstance(error, MCPError) else None
        return self._secrets.redact((str(error) or type(error).__name__) + (f" ({cause})" if cause else ""))[:1000]
