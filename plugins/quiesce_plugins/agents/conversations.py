"""Takes a session off its scope's list of conversations and drops its clients' calls, however it is deleted."""

from quiesce import Kernel, hookimpl
from quiesce.contracts.keys import Cleanup


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    from quiesce.chat import Conversations
    from quiesce.shared.client_calls import ClientCalls

    await cleanup.drop(ClientCalls(kernel, scope, session).collection)
    await Conversations(kernel, scope).forget(session, unless_used=True)
