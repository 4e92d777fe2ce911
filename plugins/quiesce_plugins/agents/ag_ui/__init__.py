"""AG-UI, for `@ag-ui/client`. Its code is imported at the first request."""

from typing import Any

from quiesce import provide
from quiesce.contracts.chat import ChatProtocol, ChatRoute


class _AgUi:
    name = "ag-ui"

    def routes(self) -> list[ChatRoute]:
        from . import _routes

        return [ChatRoute("POST", "/ag-ui/{agent}", _routes.post)]

    def show(self, message: Any) -> list[Any]:
        from ._messages import ag_ui_messages

        return ag_ui_messages(message)


@provide
def ag_ui() -> ChatProtocol:
    return _AgUi()
