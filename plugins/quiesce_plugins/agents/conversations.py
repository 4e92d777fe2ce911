"""Takes a session off its scope's list of conversations and drops its clients' calls, however it is deleted."""

from quiesce import Kernel, TurnRecord, hookimpl
from quiesce.contracts.client_tools import CLIENT_TOOLS, SUGGESTIONS, suggestions_of
from quiesce.contracts.keys import Cleanup
from quiesce.lowlevel import only_with


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup, kernel: Kernel) -> None:
    from quiesce.chat import Conversations
    from quiesce.shared.client_calls import ClientCalls

    await cleanup.drop(ClientCalls(kernel, scope, session).collection)
    if session.startswith(SUGGESTIONS):
        await cleanup.drop(suggestions_of(session, scope))
    await Conversations(kernel, scope).forget(session, unless_used=True)


@hookimpl
@only_with(CLIENT_TOOLS)
async def after_edge(session: str, record: TurnRecord, kernel: Kernel) -> None:
    """If the worker dies first, a cancelled turn's calls go with the session."""
    from quiesce.shared.client_calls import ClientCalls

    if record.status == "cancelled":
        await ClientCalls(kernel, record.scope, session).forget_turn(record.id)
