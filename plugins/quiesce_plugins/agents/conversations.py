"""Takes a session off its scope's list of conversations, however the session is deleted."""

from quiesce import Kernel, hookimpl


@hookimpl
async def delete_session(session: str, scope: str | None, kernel: Kernel) -> None:
    from quiesce.chat import Conversations

    await Conversations(kernel, scope).forget(session, unless_used=True)
