"""What a chat app needs: conversations, approvals, and an ASGI app. A `Kernel` in any role will do."""

from ._conversations import Conversations
from ._desk import Desk
from ._http import Caller, asgi_app
from ._index import Conversation, NotFound, Page
from ._messages import AgentMessage, Step, ToolUse, UserMessage

__all__ = [
    "AgentMessage", "Caller", "Conversation", "Conversations", "Desk", "NotFound", "Page", "Step", "ToolUse",
    "UserMessage", "asgi_app",
]  # fmt: skip
