"""What a chat app needs: conversations, approvals, and an ASGI app. A `Kernel` in any role will do."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._desk import Desk

if TYPE_CHECKING:
    from ._conversations import Conversations
    from ._http import Caller, asgi_app
    from ._index import Conversation, NotFound, Page
    from ._messages import AgentMessage, Step, ToolUse, UserMessage

__all__ = [
    "AgentMessage", "Caller", "Conversation", "Conversations", "Desk", "NotFound", "Page", "Step", "ToolUse",
    "UserMessage", "asgi_app",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """A command that needs only a `Desk` starts without the rest."""
    for home in ("_index", "_messages", "_conversations", "_http") if name in __all__ else ():
        found = getattr(import_module(f"{__name__}.{home}"), name, None)
        if found:
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
