"""Finding the chat protocols that a kernel has now."""

from functools import cache

from quiesce import Kernel
from quiesce.contracts.chat import ChatProtocol
from quiesce.lowlevel import entry_points


def protocols_of(kernel: Kernel) -> list[ChatProtocol]:
    if kernel.role != "client":
        return list(kernel.mounts.services(ChatProtocol).values())
    disabled = kernel.config.parse(kernel.config.data.get("disabled", []), list[str], "disabled")
    return [protocol for plugin, protocol in _installed().items() if plugin not in disabled]


@cache
def _installed() -> dict[str, ChatProtocol]:
    return {plugin: point.load()() for plugin, point in entry_points("quiesce.chat_protocols").items()}
