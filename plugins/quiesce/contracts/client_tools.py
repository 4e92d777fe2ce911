"""Tools that run in a chat's client, such as a browser. The turn waits for each result, and holds no worker."""

from typing import Any

import msgspec

from .keys import scope_prefix, segment
from .messages import Message, ToolCall

__all__ = ["CLIENT_TOOLS", "SUGGEST", "SUGGESTIONS", "ClientCall", "ClientTool", "Suggesting", "suggestions_of"]

CLIENT_TOOLS = "client_tools"  # the key of a sender's context that lists the `ClientTool`s for its message
SUGGEST = "agents.suggest"  # the handler that answers a `Suggesting`. Its event's data is the agent's name.
SUGGESTIONS = "suggestions-"  # begins the name of its sessions, which are never recorded


def suggestions_of(session: str, scope: str | None) -> str:
    """The collection with the keys `asked` and `reply`. They hold the words, and the session only the cost."""
    return f"{scope_prefix(scope)}suggestions/{segment(session)}"


class ClientTool(msgspec.Struct, frozen=True):
    """`parameters` is the JSON Schema of an object. The model is sent it, and nothing is checked against it."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class ClientCall(msgspec.Struct, frozen=True):
    """A model's call that waits for the client's result."""

    id: str
    turn: str
    call: ToolCall
    format: int = 1


class Suggesting(msgspec.Struct, frozen=True):
    """One request to an agent's model, beside any conversation. It is offered only this `tool`, and nothing runs."""

    agent: str
    messages: list[Message]
    tool: ClientTool
