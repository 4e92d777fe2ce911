"""A call as a task that the client polls: by the extension of 2026, and as the protocol of 2025-11-25 had it."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from mcp import MCPError, types
from mcp.server.context import CallNext, ServerRequestContext
from mcp.server.lowlevel import Server

from quiesce import Committed, Failed, InvalidInput

from ._content import result_of
from ._following import Follower, Ticket, waiting_for

EXTENSION = "io.modelcontextprotocol/tasks"
_EARLIER = "2025-11-25"
_POLL = 1000  # milliseconds
_Context = ServerRequestContext[Any]


class _Params(types.RequestParams):
    task_id: str
    input_responses: dict[str, types.ElicitResult] | None = None


def as_task(ticket: Ticket, status: str, *, is_modern: bool = True) -> dict[str, Any]:
    created = datetime.fromtimestamp(ticket.created, UTC)
    now = datetime.now(UTC)
    times = {"createdAt": _stamp(created), "lastUpdatedAt": _stamp(now)}
    lasting = {"ttlMs": None, "pollIntervalMs": _POLL} if is_modern else {"ttl": None, "pollInterval": _POLL}
    return {"taskId": ticket.text, "status": status, **times, **lasting}


def _stamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _plain(model: Any) -> dict[str, Any]:
    plain: dict[str, Any] = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    return plain


class Tasks:
    def __init__(self, follower: Follower, send: Callable[[types.CallToolRequestParams], Awaitable[Ticket]]) -> None:
        self._follower = follower
        self._send = send

    def add_to(self, server: Server[Any]) -> None:
        server.extensions[EXTENSION] = {}
        server.middleware.append(self._as_in_2025)
        handlers = {"get": self._get, "update": self._update, "cancel": self._cancel, "result": self._result}
        for name, handler in handlers.items():
            server.add_request_handler(f"tasks/{name}", _Params, handler)

    async def _get(self, context: _Context, params: _Params) -> dict[str, Any]:
        ticket = await self._follower.ticket(params.task_id)
        is_modern = context.protocol_version > _EARLIER
        async with self._follower.follow(ticket) as stream:
            found = await self._follower.look(stream)
        if isinstance(found, Failed) and found.cancelled:
            return as_task(ticket, "cancelled", is_modern=is_modern)
        if isinstance(found, Committed | Failed):
            if not is_modern:
                return as_task(ticket, "failed" if isinstance(found, Failed) else "completed", is_modern=False)
            return as_task(ticket, "completed") | {"result": _plain(result_of(found, ticket.is_agent))}
        has = context.session.client_capabilities
        if is_modern and has and has.elicitation and (own := [*filter(self._follower.is_for_client, found)]):
            asked = {each.id: _plain(types.ElicitRequest(params=self._follower.elicitation(each))) for each in own}
            return as_task(ticket, "input_required") | {"inputRequests": asked}
        message = {"statusMessage": waiting_for(found[0])} if found else {}
        return as_task(ticket, "working", is_modern=is_modern) | message

    async def _update(self, context: _Context, params: _Params) -> dict[str, Any]:
        await self._follower.answer(await self._follower.ticket(params.task_id), params.input_responses or {})
        return {}

    async def _cancel(self, context: _Context, params: _Params) -> dict[str, Any]:
        ticket = await self._follower.ticket(params.task_id)
        was_running = await self._follower.cancel(ticket)
        if context.protocol_version > _EARLIER:
            return {}
        if not was_running:
            raise MCPError(types.INVALID_PARAMS, "the task has already ended")
        return as_task(ticket, "cancelled", is_modern=False)

    async def _result(self, context: _Context, params: _Params) -> dict[str, Any]:
        ticket = await self._follower.ticket(params.task_id)
        async with self._follower.follow(ticket) as stream:
            ending = await stream.ending()
        assert isinstance(ending, Committed | Failed)
        related = {"io.modelcontextprotocol/related-task": {"taskId": params.task_id}}
        return _plain(result_of(ending, ticket.is_agent)) | {"_meta": related}

    async def _as_in_2025(self, ctx: _Context, call_next: CallNext) -> Any:
        """Then a server declared tasks, and a client asked for one. The SDK knows nothing of that."""
        if ctx.method == "tools/call" and ctx.protocol_version == _EARLIER and "task" in (ctx.params or {}):
            try:
                ticket = await self._send(types.CallToolRequestParams.model_validate(ctx.params, by_name=False))
            except InvalidInput as error:
                raise MCPError(types.INVALID_PARAMS, str(error)) from None
            return {"task": as_task(ticket, "working", is_modern=False)}
        result: Any = await call_next(ctx)
        if ctx.method == "initialize" and result["protocolVersion"] == _EARLIER:
            result["capabilities"]["tasks"] = {"cancel": {}, "requests": {"tools": {"call": {}}}}
        elif ctx.method == "tools/list" and ctx.protocol_version == _EARLIER:
            for tool in result["tools"]:
                tool["execution"] = {"taskSupport": "optional"}
        return result
