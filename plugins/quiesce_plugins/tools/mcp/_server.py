"""quiesce as an MCP server. Each call is a turn, so it passes the same hooks as any other."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import anyio
import msgspec
from mcp import MCPError, types
from mcp.server.lowlevel import Server

from quiesce import Committed, Failed, InvalidInput, Kernel, Stream, convert
from quiesce.contracts.context import TOOLS
from quiesce.contracts.control import Approvals
from quiesce.contracts.messages import Image, Text
from quiesce.contracts.names import COMPOSE, CONTEXTUAL_SEARCH, agent_handler
from quiesce.contracts.tools import Catalogue, Offer, View

from ._offered import HANDLER, OfferedCall

_LOOK = 0.1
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

    def server(self) -> Server[Any]:
        for agent in self.agents:
            if agent_handler(agent) not in self.kernel.mounts.handlers:
                raise InvalidInput(f'there is no agent "{agent}"')
        if self.gateway and (absent := _GATEWAY.keys() - self.kernel.mounts.tools.keys()):
            raise InvalidInput(f'a gateway needs the tool "{min(absent)}", whose plugin is disabled')
        if clash := self._agents().keys() & self._offers().keys():
            raise InvalidInput(f'"{min(clash)}" would name both a tool and an agent: offer only one of them')
        return Server("quiesce", version=version("quiesce"), on_list_tools=self._list, on_call_tool=self._call)

    def _reach(self) -> list[str]:
        upstream = [glob.escape(name) for name, tool in self.kernel.mounts.tools.items() if "mcp" in tool.meta]
        return [*(self.tools or upstream), *_GATEWAY] if self.gateway else self.tools

    def _offers(self) -> Mapping[str, Offer]:
        [catalogue] = self.kernel.mounts.services(Catalogue).values()
        patterns = [*_GATEWAY] if self.gateway else self.tools
        return catalogue.offers(View(self.kernel.mounts, self.scope, {TOOLS: patterns}))

    def _agents(self) -> dict[str, str]:
        return {re.sub(r"[^A-Za-z0-9_-]", "_", f"ask_{agent}"): agent for agent in self.agents}

    async def _list(self, context: Any, params: Any) -> types.ListToolsResult:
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
        return types.ListToolsResult(tools=tools)

    async def _call(self, context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        args = params.arguments or {}
        try:
            if agent := self._agents().get(params.name):
                question = convert(args, _Question)
                # Under its own prefix, so that a client cannot read or join any other session.
                session = question.conversation and f"mcp/{self.scope or ''}/{agent}/{question.conversation}"
                ending = await self._run(agent_handler(agent), question.prompt, session or None)
            elif offer := self._offers().get(params.name):
                ending = await self._run(HANDLER, OfferedCall(offer.tool.name, args, self._reach()), None)
            else:
                raise MCPError(types.INVALID_PARAMS, f'there is no tool "{params.name}"')
        except InvalidInput as error:
            ending = str(error)
        if isinstance(ending, str):
            return types.CallToolResult(content=[types.TextContent(text=ending)], is_error=True)
        return _result(ending.result.get("output") or ending.result["text"] if agent else ending.result)

    async def _run(self, handler: str, data: Any, session: str | None) -> Committed | str:
        """The turn's ending, or why it has no result."""
        async with self.kernel.stream(handler, data, session=session, scope=self.scope, through_waits=True) as stream:
            outcome: list[Committed | str] = []

            async def watch() -> None:
                outcome.append(await self._approval(stream))
                tasks.cancel_scope.cancel()

            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(watch)
                    ending = await stream.ending()
                    assert isinstance(ending, (Committed, Failed))
                    outcome.append(ending.error if isinstance(ending, Failed) else ending)
                    tasks.cancel_scope.cancel()
            finally:
                if not outcome:  # the client gave up
                    with anyio.move_on_after(5, shield=True):
                        await self.kernel.cancel(stream.session, stream.turn)
            return outcome[0]

    async def _approval(self, stream: Stream) -> str:
        """Returns once the turn waits for a person, who may take longer than any client waits."""
        desk = self.kernel.mounts.services(Approvals).get("approvals")
        while True:
            await anyio.sleep(_LOOK)
            if desk and await stream.waiting_for() and (questions := await desk.pending(stream.session)):
                question = questions[0]
                return (
                    f'"{question.tool}" has not run yet: it awaits approval {question.id}, which the user can give '
                    f"with `quiesce approvals`. Do not call it again. `quiesce log {stream.session}` will show it."
                )


def _hints(offer: Offer) -> types.ToolAnnotations | None:
    """An effect of "none" is not read-only: such a tool may stage writes, or call others that have effects."""
    return types.ToolAnnotations(idempotent_hint=True) if offer.tool.effect == "idempotent" else None


def _result(value: Any) -> types.CallToolResult:
    if blocks := _images(value):
        return types.CallToolResult(content=blocks)
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    structured: dict[str, Any] = {"structured_content": value} if isinstance(value, dict) else {}
    return types.CallToolResult(content=[types.TextContent(text=text)], **structured)


def _images(value: Any) -> list[Any]:
    """The blocks of a result that holds an image or a document, and nothing for any other."""
    items = value if isinstance(value, list) else [value]
    try:
        blocks: list[Text | Image] = convert(items, list[Text | Image])
    except InvalidInput:
        return []
    images = [block for block in blocks if isinstance(block, Image)]
    if not images or not all(image.data for image in images) or msgspec.to_builtins(blocks) != items:
        return []
    return [*map(_content, blocks)]


def _content(block: Text | Image) -> Any:
    if isinstance(block, Text):
        return types.TextContent(text=block.text)
    if not block.is_document:
        return types.ImageContent(data=block.data, mime_type=block.media_type)
    uri = f"attachment:///{quote(block.name)}"
    return types.EmbeddedResource(
        resource=types.BlobResourceContents(uri=uri, mime_type=block.media_type, blob=block.data)
    )
