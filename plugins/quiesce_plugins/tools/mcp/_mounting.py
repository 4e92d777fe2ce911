"""Mounts what servers list: their tools, and tools that reach their resources and prompts."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from mcp import Client, MCPError, types

from quiesce import CallError, InvalidInput, Plugin, PluginError, Tool, Turn
from quiesce.contracts.context import FOR_MODEL
from quiesce.contracts.tools import Schemas

from ._calling import Exchange
from ._connection import Connection, every_page
from ._pending import Pending
from ._results import as_text, for_a_model, for_a_program, value_of
from ._servers import Servers

_LONGEST_NAME = 128
_TEXT = {"type": "string"}


class Mounter:
    def __init__(self, plugin: Plugin, schemas: Schemas, servers: Servers) -> None:
        self._plugin = plugin
        self._schemas = schemas
        self._servers = servers
        self._connections = servers.shared.values()
        self._undo: list[Callable[[], None]] = []
        self._listed: object = None

    def remount(self) -> None:
        """All servers, in the config's order, so that no name depends on which one answered first."""
        listed = [(each.tools, each.capabilities) for each in self._connections]
        if listed == self._listed:
            return
        while self._undo:
            self._undo.pop()()
        for connection in self._connections:
            for tool in self._tools(connection):
                self._mount(connection, tool)
        self._listed = listed

    def _mount(self, connection: Connection, tool: Tool) -> None:
        for name in (tool.name, _with_digest(tool.name, connection.name, tool.meta["mcp"]["tool"])):
            try:
                self._undo.append(self._plugin.mount(replace(tool, name=name)))
                return
            except PluginError:
                continue
        connection.warn(f'it lists "{tool.name}" more than once')

    def _tools(self, connection: Connection) -> Iterator[Tool]:
        listed = sorted(connection.tools, key=lambda each: each.name)
        made = [_own_tool(self._servers, connection, each) for each in listed]
        prefix = f"{connection.name}_" if connection.server.prefix is None else connection.server.prefix
        for original, run, schema, fields in [*made, *_readers(self._servers, connection)]:
            if not _fits(original, connection.server.tools) or _fits(original, connection.server.exclude):
                continue
            name = re.sub(r"[^!-~]", "_", prefix + original)
            if name != prefix + original or not 0 < len(name) <= _LONGEST_NAME:
                name = _with_digest(name, connection.name, original)
            meta = {"external": True, "two_forms": True, "mcp": {"server": connection.name, "tool": original}}
            try:
                yield self._schemas.tool(name, run, schema, meta=meta, **fields)
            except InvalidInput as error:
                connection.warn(f"left out {error}")


def _fits(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _with_digest(name: str, server: str, original: str) -> str:
    return f"{name[: _LONGEST_NAME - 9]}_{hashlib.sha256(ascii((server, original)).encode()).hexdigest()[:8]}"


def _own_tool(servers: Servers, connection: Connection, listed: types.Tool) -> tuple[str, Any, Any, dict[str, Any]]:
    hints = listed.annotations or types.ToolAnnotations()
    hinted = "none" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "once"
    stated = [effect for pattern, effect in connection.server.effects.items() if fnmatchcase(listed.name, pattern)]
    effect = stated[0] if stated else hinted

    async def run(turn: Turn, args: dict[str, Any]) -> Any:
        result = await Exchange(turn, servers, connection.name, listed.name, args, effect).result()
        if result.is_error:
            raise CallError(f'MCP server "{connection.name}" reports: {as_text(result)}', retry=False)
        return for_a_model(result) if turn.context.get(FOR_MODEL) else for_a_program(result, bool(listed.output_schema))

    description = listed.description or listed.title or ""
    fields = {"description": description, "effect": effect, "output_schema": listed.output_schema or {}}
    return listed.name, run, listed.input_schema, fields


def _readers(servers: Servers, connection: Connection) -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    def reader(name: str, does: str, ask: Any, required: list[str], /, **properties: Any) -> Any:
        async def run(turn: Turn, args: dict[str, Any]) -> Any:
            own = servers.connection(connection.name, turn.scope)
            return await own.request(lambda client: ask(client, **args), Pending())

        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return name, run, schema, {"description": f"{does} of the server {connection.name}.", "effect": "none"}

    if connection.capabilities.resources:
        yield reader("list_resources", "List the resources and resource templates", _list_resources, [])
        yield reader("read_resource", "Read a resource", _read_resource, ["uri"], uri=_TEXT)
    if connection.capabilities.prompts:
        texts = {"type": "object", "additionalProperties": _TEXT}
        yield reader("list_prompts", "List the prompts", _list_prompts, [])
        yield reader("get_prompt", "Fill in a prompt", _get_prompt, ["name"], name=_TEXT, arguments=texts)


async def _list_resources(client: Client) -> list[Any]:
    found = await every_page(client.list_resources, "resources")
    try:
        found += await every_page(client.list_resource_templates, "resource_templates")
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
    return [*map(_plain, found)]


async def _read_resource(client: Client, uri: str) -> Any:
    return value_of((await client.read_resource(uri)).contents)


async def _list_prompts(client: Client) -> list[Any]:
    return [*map(_plain, await every_page(client.list_prompts, "prompts"))]


async def _get_prompt(client: Client, name: str, arguments: dict[str, str] | None = None) -> list[Any]:
    messages = (await client.get_prompt(name, arguments)).messages
    return [{"role": message.role, "content": value_of([message.content])} for message in messages]


def _plain(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
