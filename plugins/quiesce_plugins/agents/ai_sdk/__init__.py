"""The AI SDK's UI message stream, for `useChat`. Its code is imported at the first request."""

from typing import Any

from quiesce import provide
from quiesce.contracts.chat import ChatProtocol, ChatRoute


class _AiSdk:
    name = "ai-sdk"

    def routes(self) -> list[ChatRoute]:
        from . import _routes, _syncing

        return [
            ChatRoute("POST", "/ai-sdk/{agent}", _routes.post),
            ChatRoute("GET", "/ai-sdk/{agent}/{chat:path}/stream", _routes.resume),
            ChatRoute("GET", "/ai-sdk/{agent}/{chat:path}/sync", _syncing.sync),
        ]

    def show(self, message: Any) -> list[Any]:
        from ._parts import ui_message

        return [ui_message(message)]


@provide
def ai_sdk() -> ChatProtocol:
    return _AiSdk()
