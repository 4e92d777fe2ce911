"""The wire protocols in which `quiesce.chat.asgi_app` talks to a chat client."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

__all__ = ["ChatProtocol", "ChatRoute"]


class ChatRoute(NamedTuple):
    """`answer` takes a `quiesce.chat.protocols.Visit` and the path's parameters, and returns a Starlette response.

    A parameter `{agent}` is checked first, against the agents that the app offers.
    """

    method: str
    path: str
    answer: Callable[..., Awaitable[Any]]


class ChatProtocol(Protocol):
    """Provide one to add its routes to the app.

    A client kernel loads no plugin. To serve there too, name the provider, which must then take no argument, in the
    entry-point group `quiesce.chat_protocols`, under the plugin's name.
    """

    name: str  # as in `?format=NAME`

    def routes(self) -> Sequence[ChatRoute]: ...

    def show(self, message: Any) -> list[Any]:
        """A stored `UserMessage` or `AgentMessage`, as the messages that the protocol's client keeps."""
