"""CopilotKit's runs for suggestions. Each has a copy of the thread under a new id, and is no conversation."""

import secrets
from contextlib import suppress
from typing import Any

import anyio
from starlette.responses import Response

from quiesce import InvalidInput, admin
from quiesce.chat.protocols import Emit, EventStream, Visit
from quiesce.contracts.client_tools import SUGGEST, SUGGESTIONS, Suggesting, suggestions_of
from quiesce.contracts.messages import Message, Text
from quiesce.shared.client_calls import read_client_tools

from ._messages import Json, call_events, run_error

_TOOL = "copilotkitSuggest"
_MOST_TEXT = 64_000  # characters of the thread, from its end
_PATIENCE = 60.0  # seconds. A later suggestion is of no use.


def is_for_suggestions(forwarded: Any) -> bool:
    match forwarded:
        case {"toolChoice": {"function": {"name": name}}}:
            return bool(name == _TOOL)
    return False


def suggestions(visit: Visit, agent: str, ids: Json, thread: list[Json], tools: list[Any]) -> Response:
    tool = next((each for each in read_client_tools(tools) if each.name == _TOOL), None)
    if tool is None:
        raise InvalidInput(f'a run that chooses the tool "{_TOOL}" must have it among its tools')
    asked = Suggesting(agent, _latest_words(thread), tool)

    async def tell(emit: Emit) -> None:
        await emit([{"type": "RUN_STARTED", **ids}])
        reply = await _ask(visit, asked)
        if reply is None:
            await emit([run_error("the agent has made no suggestions")])
            return
        parent = f"suggestions-{secrets.token_hex(8)}"
        for place, call in enumerate(reply.calls):
            await emit(call_events(f"{parent}-call{place}", parent, call))
        await emit([{"type": "RUN_FINISHED", **ids, "outcome": {"type": "success"}}])

    return EventStream(tell, run_error)


async def _ask(visit: Visit, asked: Suggesting) -> Message | None:
    """The copy of the user's words goes however the run ends. The session stays if it has a reply's cost to show."""
    kernel = visit.kernel
    caller = visit.caller
    session = SUGGESTIONS + secrets.token_hex(10)
    keys = suggestions_of(session, caller.scope)
    reply: Message | None = None
    try:
        with anyio.move_on_after(_PATIENCE):
            await kernel.put(f"{keys}/asked", asked)
            await kernel.run(
                SUGGEST, asked.agent, session=session, scope=caller.scope, context=caller.context, through_waits=True
            )
            reply = await kernel.get(f"{keys}/reply", type=Message)
        return reply
    finally:
        with anyio.move_on_after(_PATIENCE, shield=True):
            if reply is None:
                with suppress(InvalidInput):  # it was never sent
                    await admin.delete_session(kernel, session, undo=False)
            await kernel.delete(f"{keys}/asked")
            await kernel.delete(f"{keys}/reply")


def _latest_words(thread: list[Json]) -> list[Message]:
    """Only what the user and the agent said. A client's system messages and results are not believed."""
    messages: list[Message] = []
    room = _MOST_TEXT
    for each in reversed(thread):
        text = _text_of(each.get("content"))[:room]
        if each.get("role") in ("user", "assistant") and text.strip():
            messages.append(Message(each["role"], [Text(text)]))
            room -= len(text)
    while messages and messages[-1].role != "user":
        messages.pop()
    if not messages or messages[0].role != "user":
        raise InvalidInput("a run for suggestions must end with a user's message")
    return messages[::-1]


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""
