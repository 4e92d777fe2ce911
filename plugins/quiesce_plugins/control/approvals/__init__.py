"""Questions that a turn puts to a person, and can wait days for."""

from typing import Annotated

import msgspec

from quiesce import CallError, Kernel, Plugin, Turn, hookimpl, lifespan, provide, settings, tool
from quiesce.contracts.control import Approvals, Questions
from quiesce.contracts.keys import Cleanup

from ._desk import LedgerDesk


@settings
class Settings(msgspec.Struct):
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 7 * 86400.0
    ask_user: bool = False


@provide
def approvals(kernel: Kernel, own: Settings) -> Approvals:
    return LedgerDesk(kernel, timeout=own.timeout)


@provide
def questions(kernel: Kernel) -> Questions:
    return LedgerDesk(kernel)


@lifespan
def mount_ask_user(plugin: Plugin, own: Settings, desk: Approvals) -> None:
    @tool(effect="none", meta={"local": True, "pinned": True})
    async def ask_user(question: str, turn: Turn) -> str:
        """Ask the user a question, and wait for the answer."""
        verdict = await desk.ask(turn, "question", "ask_user", {"question": question})
        if verdict.outcome != "approved":
            raise CallError("the user did not answer", retry=False)
        return str(verdict.answer)

    if own.ask_user:
        plugin.mount(ask_user)


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    await LedgerDesk(kernel).forget(session, scope, cleanup)
