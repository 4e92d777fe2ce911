"""A request's tools as a provider sees them, and the way back from its calls."""

from collections.abc import Mapping
from typing import Any

import msgspec

from quiesce.contracts.messages import Block, Message, ToolCall
from quiesce.contracts.model import ToolSpec
from quiesce.lowlevel import is_too_deep

from ._names import wire_name
from ._schemas import with_aliases, with_plain_root

_DEEPEST_ARGUMENTS = 48  # leaves room for the reply around them, within the kernel's limit


class WireTools:
    """`specs` have valid names, and a plain object for a schema. With `alias_keys`, parameters have valid names too."""

    def __init__(self, tools: list[ToolSpec], *, alias_keys: bool = False) -> None:
        self.specs: list[ToolSpec] = []
        self._names: dict[str, str] = {}
        self._aliases: dict[str, dict[str, str]] = {}  # of the few tools that need any
        for tool in tools:
            name = wire_name(tool.name)
            schema = with_plain_root(tool.input_schema)
            aliases = dict[str, str]()
            if alias_keys:
                schema = with_aliases(schema, aliases)
            if aliases:
                self._aliases[tool.name] = aliases
            self._names[name] = tool.name
            self.specs.append(ToolSpec(name, tool.description, schema))

    def aliased(self, messages: list[Message]) -> list[Message]:
        """The conversation, with its calls' parameters as the model wrote them."""
        if not self._aliases:
            return messages
        return [Message(message.role, [*map(self._aliased, message.content)]) for message in messages]

    def _aliased(self, block: Block) -> Block:
        if isinstance(block, ToolCall) and block.name in self._aliases:
            return ToolCall(block.id, block.name, _renamed(block.arguments, self._aliases[block.name]), block.error)
        return block

    def call(self, id: str, name: str, arguments: str) -> ToolCall:
        """A call that the model made, in the tool's own names. `arguments` is JSON, and may be empty."""
        name = self._names.get(name, name)
        try:
            read = _read(arguments)
        except (ValueError, RecursionError) as error:
            problem = f"not run: its arguments are not one JSON object ({error}): {arguments[:200]!a}"
            return ToolCall(id, name, error=problem)
        aliases = self._aliases.get(name)
        if aliases:
            read = _renamed(read, {alias: key for key, alias in aliases.items()})
        return ToolCall(id, name, read)


def _read(written: str) -> dict[str, Any]:
    if written.strip() in ("", "null"):
        return {}
    arguments = msgspec.json.decode(written)
    if isinstance(arguments, str):  # encoded twice
        arguments = msgspec.json.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("they are another kind of value")
    if is_too_deep(arguments, _DEEPEST_ARGUMENTS):
        raise ValueError(f"they are nested more than {_DEEPEST_ARGUMENTS} levels deep")
    return arguments


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value
