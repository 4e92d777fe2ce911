"""quiesce as an MCP server. Each call is a turn, so it passes the same hooks as any other."""

import asyncio
import glob
import logging
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import anyio
import msgspec
from mcp import MCPError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from quiesce import Generation, InvalidInput, Kernel, convert
from quiesce.contracts.context import TOOLS
from quiesce.contracts.names import COMPOSE, CONTEXTUAL_SEARCH, agent_handler
from quiesce.contracts.search import Search
from quiesce.contracts.tools import Catalogue, Offer, View

from ._answering import Answering
from ._content import error_result
from ._following import Follower, Ticket
from ._offered import HANDLER, OfferedCall
from ._tasks import Tasks

_LOOK = 0.25
_GATEWAY = {
    COMPOSE: "Run a Python program that calls the tools that contextual_search finds. Await each by name with "
    "keyword arguments, as in `await files_read(path='a')`; run several with asyncio.gather. Objects are dicts. Only "
    "the last expression is returned. The program is type-checked first, and has no files or network of its own.",
    CONTEXTUAL_SEARCH: "Find tools for a task. Say in a sentence what you need, then call them with compose.",
}


class _Question(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    conversation: str | None = None


_QUESTION = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string"},
        "conversation": {"type": "string", "description": "Any name. Calls that share it share their history."},
    },
    "required": ["prompt"],
}


@dataclass
class Offering:
    kernel: Kernel
    tools: list[str] = field(default_factory=list)
    agents: list[str] = field(default_factory=list)
    gateway: bool = False
    scope: str | None = None
    client_approves: bool = False

    def __post_init__(self) -> None:
        self._follower = Follower(self.kernel, self.scope, self.client_approves)
        self._changes = InMemorySubscriptionBus()

    def server(self) -> Server[Any]:
        for agent in self.agents:
            if agent_handler(agent) not in self.kernel.mounts.handlers:
                raise InvalidInput(f'there is no agent "{agent}"')
        if self.gateway and (absent := _GATEWAY.keys() - self.kernel.mounts.tools.keys()):
            raise InvalidInput(f'a gateway needs the tool "{min(absent)}", whose plugin is disabled')
        clash = self._agents().keys() & self._offers().keys()
        if clash:
            raise InvalidInput(f'"{min(clash)}" would name both a tool and an agent: offer only one of them')
        server = _Server(
            "quiesce",
            version=version("quiesce"),
            lifespan=self._live,
            on_list_tools=self._list,
            on_call_tool=self._call,
            on_subscriptions_listen=ListenHandler(self._changes),
        )
        server.add_notification_handler("notifications/initialized", types.NotificationParams, self._tell_of_changes)
        Tasks(self._follower, self._send).add_to(server)
        return server

    def _reach(self) -> list[str]:
        upstream = [glob.escape(name) for name, tool in self.kernel.mounts.tools.items() if "mcp" in tool.meta]
        return [*(self.tools or upstream), *_GATEWAY] if self.gateway else self.tools

    def _offers(self) -> Mapping[str, Offer]:
        [catalogue] = self.kernel.mounts.services(Catalogue).values()
        patterns = [*_GATEWAY] if self.gateway else self.tools
        return catalogue.offers(View(self.kernel.mounts, self.scope, {TOOLS: patterns}))

    def _agents(self) -> dict[str, str]:
        return {re.sub(r"[^A-Za-z0-9_-]", "_", f"ask_{agent}"): agent for agent in self.agents}

    def _listed(self) -> list[types.Tool]:
        tools = [
            types.Tool(
                name=name,
                description=_GATEWAY[name] if self.gateway else offer.spec.description,
                input_schema=offer.spec.input_schema,
                annotations=_hints(offer),
            )
            for name, offer in self._offers().items()
        ]
        for name, agent in self._agents().items():
            tools.append(types.Tool(name=name, description=f"Ask the agent {agent}.", input_schema=_QUESTION))
        return tools

    async def _list(self, context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._listed())

    async def _call(self, context: Any, params: types.CallToolRequestParams) -> Any:
        try:
            if params.request_state is None:
                ticket = await self._send(params)
            else:
                ticket = await self._follower.ticket(params.request_state)
                await self._follower.answer(ticket, params.input_responses or {})
        except InvalidInput as error:
            return error_result(str(error))
        async with self._follower.follow(ticket) as stream:
            return await Answering(self._follower, context, ticket).response(stream)

    async def _send(self, params: types.CallToolRequestParams) -> Ticket:
        args = params.arguments or {}
        session = secrets.token_hex(8)
        data: Any
        agent = self._agents().get(params.name)
        if agent:
            question = convert(args, _Question)
            session = f"{agent}/{question.conversation}" if question.conversation else session
            handler = agent_handler(agent)
            data = question.prompt
        elif offer := self._offers().get(params.name):
            handler = HANDLER
            data = OfferedCall(offer.tool.name, args, self._reach())
        else:
            raise MCPError(types.INVALID_PARAMS, f'there is no tool "{params.name}"')
        session, turn = await self.kernel.send(handler, data, session=self._follower.prefix + session, scope=self.scope)
        return Ticket(session, turn, bool(agent), self.kernel.clock())

    @asynccontextmanager
    async def _live(self, server: Server[Any]) -> AsyncIterator[None]:
        if self.gateway:
            await self._warn_if_it_cannot_search()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._announce_changes, self.kernel.mounts, self._listed())
            yield
            tasks.cancel_scope.cancel()

    async def _warn_if_it_cannot_search(self) -> None:
        for search in self.kernel.mounts.services(Search).values():
            try:  # among no tools, so that nothing is loaded
                await search.search(View(self.kernel.mounts, self.scope, {TOOLS: []}), "a tool", kinds=["tool"])
            except InvalidInput as error:
                logging.getLogger("quiesce").warning("the gateway's clients will find no tool, as %s", error)

    async def _announce_changes(self, mounts: Generation, listed: list[types.Tool]) -> None:
        while True:
            await anyio.sleep(_LOOK)
            if mounts is not self.kernel.mounts:
                before = listed
                mounts = self.kernel.mounts
                listed = self._listed()
                if listed != before:
                    await self._changes.publish(ToolsListChanged())

    async def _tell_of_changes(self, context: Any, params: Any) -> None:
        """Before 2026 a client is told unasked, for as long as it is connected."""
        changes = asyncio.Queue[object]()
        unsubscribe = self._changes.subscribe(changes.put_nowait)
        try:
            while True:
                await changes.get()
                await context.session.send_tool_list_changed()
        finally:
            unsubscribe()


class _Server(Server[Any]):
    def create_initialization_options(self, *args: Any, **kwargs: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


def _hints(offer: Offer) -> types.ToolAnnotations | None:
    """An effect of "none" is not read-only: such a tool may stage writes, or call others that have effects."""
    return types.ToolAnnotations(idempotent_hint=True) if offer.tool.effect == "idempotent" else None
