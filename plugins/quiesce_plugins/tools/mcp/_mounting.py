"""Mounts what servers list: their tools, and tools that reach their resources and prompts."""

import base64
import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from mcp import Client, MCPError, types

from quiesce import CallError, InvalidInput, Plugin, PluginError, Tool, Turn
from quiesce.contracts.documents import LARGEST_DOCUMENT, document, document_type
from quiesce.contracts.messages import Image, Text
from quiesce.contracts.tools import Schemas

from ._connection import Connection, every_page

_LONGEST_NAME = 128
_TEXT = {"type": "string"}


class Mounter:
    def __init__(self, plugin: Plugin, schemas: Schemas, connections: list[Connection]) -> None:
        self._plugin, self._schemas, self._connections = plugin, schemas, connections
        self._undo: list[Callable[[], None]] = []
        self._listed: object = None
        self._warned: set[str] = set()

    def remount(self) -> None:
        """All servers, in the config's order, so that no name depends on which one answered first."""
        if (listed := [(each.tools, each.capabilities) for each in self._connections]) == self._listed:
            return
        while self._undo:
            self._undo.pop()()
        for connection in self._connections:
            for tool in self._tools(connection):
                if any(fnmatchcase(tool.meta["mcp"]["tool"], pattern) for pattern in connection.server.tools):
                    self._mount(connection, tool)
        self._listed = listed

    def _mount(self, connection: Connection, tool: Tool) -> None:
        for name in (tool.name, _with_digest(tool.name, connection.name, tool.meta["mcp"]["tool"])):
            try:
                self._undo.append(self._plugin.mount(replace(tool, name=name)))
                return
            except PluginError:
                continue
        self._warn(connection, f'it lists "{tool.name}" more than once')

    def _warn(self, connection: Connection, problem: str) -> None:
        if (message := f'MCP server "{connection.name}": {problem}') not in self._warned:
            self._warned.add(message)
            logging.getLogger("quiesce").warning("%s", message)

    def _tools(self, connection: Connection) -> Iterator[Tool]:
        made = [_own_tool(connection, each) for each in sorted(connection.tools, key=lambda each: each.name)]
        prefix = f"{connection.name}_" if connection.server.prefix is None else connection.server.prefix
        for original, run, schema, fields in [*made, *_readers(connection)]:
            name = re.sub(r"[^!-~]", "_", prefix + original)
            if name != prefix + original or not 0 < len(name) <= _LONGEST_NAME:
                name = _with_digest(name, connection.name, original)
            meta = {"external": True, "mcp": {"server": connection.name, "tool": original}}
            try:
                yield self._schemas.tool(name, run, schema, meta=meta, **fields)
            except InvalidInput as error:
                self._warn(connection, f"left out {error}")


def _with_digest(name: str, server: str, original: str) -> str:
    return f"{name[: _LONGEST_NAME - 9]}_{hashlib.sha256(ascii((server, original)).encode()).hexdigest()[:8]}"


def _own_tool(connection: Connection, listed: types.Tool) -> tuple[str, Any, Any, dict[str, Any]]:
    hints = listed.annotations or types.ToolAnnotations()
    hinted = "none" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "once"
    stated = [effect for pattern, effect in connection.server.effects.items() if fnmatchcase(listed.name, pattern)]
    effect = stated[0] if stated else hinted

    async def run(turn: Turn, args: dict[str, Any]) -> Any:
        result = await connection.request(lambda client: client.call_tool(listed.name, args), once=effect == "once")
        if result.is_error:
            said = "\n".join(part.text for part in map(_part, result.content) if isinstance(part, Text))
            raise CallError(f'MCP server "{connection.name}" reports: {said or result.structured_content}', retry=False)
        value = _value(result.content)
        structured = result.structured_content is not None and (listed.output_schema or isinstance(value, str))
        return result.structured_content if structured else value

    description = listed.description or listed.title or ""
    fields = {"description": description, "effect": effect, "output_schema": listed.output_schema or {}}
    return listed.name, run, listed.input_schema, fields


def _readers(connection: Connection) -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    def reader(name: str, does: str, ask: Any, required: list[str], /, **properties: Any) -> Any:
        async def run(turn: Turn, args: dict[str, Any]) -> Any:
            return await connection.request(lambda client: ask(client, **args))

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
    return _value((await client.read_resource(uri)).contents)


async def _list_prompts(client: Client) -> list[Any]:
    return [*map(_plain, await every_page(client.list_prompts, "prompts"))]


async def _get_prompt(client: Client, name: str, arguments: dict[str, str] | None = None) -> list[Any]:
    messages = (await client.get_prompt(name, arguments)).messages
    return [{"role": message.role, "content": _value([message.content])} for message in messages]


def _plain(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _value(content: list[Any]) -> str | list[Text | Image]:
    parts = [*map(_part, content)]
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _part(block: Any) -> Text | Image:
    if isinstance(block, types.EmbeddedResource):
        return _part(block.resource)
    if isinstance(block, (types.TextContent, types.TextResourceContents)):
        return Text(block.text)
    if isinstance(block, types.ResourceLink):
        return Text(f"[resource {block.name}: {block.uri}]")
    media_type = getattr(block, "mime_type", None) or "binary"
    data = getattr(block, "data", None) or getattr(block, "blob", "")
    if media_type.startswith("image/"):
        return Image(media_type, data)
    name = unquote(str(getattr(block, "uri", "")))
    kind, size = document_type(name, getattr(block, "mime_type", None) or ""), len(data) * 3 // 4
    if kind and 0 < size <= LARGEST_DOCUMENT:
        return document(base64.b64decode(data), kind, name)
    if media_type.startswith("text/"):
        return Text(base64.b64decode(data).decode(errors="replace"))
    return Text(f"[{media_type} content of about {size} bytes was left out]")
