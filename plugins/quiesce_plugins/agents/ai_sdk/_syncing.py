"""The stream that keeps `useStoredChat` equal to the store. Unlike the AI SDK's own, it can take anything back.

    {"type": "messages", "after": ID, "messages": [...]}    replaces all after that message, or with no id, all
    {"type": "parts", "id": ID, "from": N, "parts": [...], "metadata": {...}}    replaces an answer's parts from N on
    {"type": "text", "id": ID, "delta": TEXT}    extends an answer's last part
    {"type": "rest", "version": V}    ends the stream: nothing is under way, or someone must answer

A client that asks again with that version gets a 204 until something has changed.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace
from starlette.responses import Response

from quiesce import QuiesceError, admin
from quiesce.chat import AgentMessage, Desk, NotFound, UserMessage
from quiesce.chat.protocols import Emit, Event, EventStream, Visit, growth
from quiesce.lowlevel import digest, dump_json
from quiesce.shared.client_calls import ClientCalls

from ._parts import ui_message

_LOOK = 1.0  # seconds between looks for other tabs' messages, while an answer is followed
_ABSENT = "none"  # the version of a conversation that does not exist


async def sync(visit: Visit, chat: str) -> Response:
    query = visit.request.query_params
    syncing = _Syncing(visit, chat, query.get("after"))
    if "version" in query and query["version"] == await syncing.version():
        return Response(status_code=204, headers={"cache-control": "no-store"})
    return EventStream(syncing.tell, lambda text: {"type": "error", "errorText": text})


class _Syncing:
    def __init__(self, visit: Visit, chat: str, after: str | None) -> None:
        self._visit = visit
        self._chat = chat
        self._after = after  # the last answer that the client has, and that can no longer change
        self._known = set[str]()  # the unfinished turns that it has been told of

    async def version(self) -> str:
        kernel = self._visit.kernel
        scope = self._visit.caller.scope
        conversation = await self._visit.index.get(self._chat)
        if conversation is None:
            return _ABSENT
        status = await admin.session_status(kernel, conversation.session)
        facts: list[Any] = [conversation.nonce, status.version]
        if status.turn:
            asked = await Desk(kernel).asked(conversation.session, scope)
            facts.append([(question.id, verdict is None) for question, verdict in asked])
            facts.append([each.id for each in await ClientCalls(kernel, scope, conversation.session).list_open()])
            facts.append([(turn.id, turn.state) for turn in await admin.unfinished_turns(kernel, conversation.session)])
        return digest(dump_json(facts))

    async def tell(self, emit: Emit) -> None:
        while True:
            version = await self.version()  # first, so that a change between the two reads is sent again, not missed
            messages = await self._send_messages(emit)
            unfinished = [each for each in messages if isinstance(each, AgentMessage) and not each.ended]
            if not unfinished or unfinished[0].needs_input:
                await emit([{"type": "rest", "version": version}])
                return
            self._known.update(each.id for each in unfinished)
            with suppress(NotFound):  # it has been deleted meanwhile
                await _race(partial(self._follow, emit, unfinished[0]), self._until_another_is_sent)

    async def _send_messages(self, emit: Emit) -> list[UserMessage | AgentMessage]:
        messages = await self._read(self._after)
        if messages and messages[0].id == self._after:
            if _is_final(messages[0]):
                del messages[0]
            else:  # it has been edited
                self._after = None
                messages = await self._read(None)
        else:
            self._after = None
        await emit([{"type": "messages", "after": self._after, "messages": [*map(ui_message, messages)]}])
        for message in messages:
            if isinstance(message, AgentMessage) and not message.ended:
                break
            if _is_final(message):
                self._after = message.id
        return messages

    async def _read(self, since: str | None) -> list[UserMessage | AgentMessage]:
        try:
            return await self._visit.conversations.messages(self._chat, since=since, live=False)
        except NotFound:
            return []

    async def _follow(self, emit: Emit, told: AgentMessage) -> None:
        parts: list[Any] = []  # that the client is known to have. At first it may have kept some of its own.
        async with self._visit.conversations.follow(self._chat, told.id) as values:
            async for message in values:
                if message != told:
                    event, parts = _change(told, message, parts)
                    await emit([event])
                    told = message

    async def _until_another_is_sent(self) -> None:
        session = (await self._visit.conversations.get(self._chat)).session
        while True:
            await anyio.sleep(_LOOK)
            unfinished = await admin.unfinished_turns(self._visit.kernel, session)
            if unfinished and unfinished[-1].id not in self._known:
                self._known.add(unfinished[-1].id)  # it may be a turn that no message shows
                return


async def _race(*works: Callable[[], Awaitable[None]]) -> None:
    """Until the first returns or fails. Its error is raised as it is, and not in a group."""
    errors: list[QuiesceError] = []

    async def run(work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except QuiesceError as error:
            errors.append(error)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for work in works:
            tasks.start_soon(run, work)
    if errors:
        raise errors[0]


def _is_final(message: UserMessage | AgentMessage) -> bool:
    """An edit drops all after it, so while such an answer stands, all before it does. A failed one may be retried."""
    return isinstance(message, AgentMessage) and message.status == "committed" and not message.imported


def _change(told: AgentMessage, message: AgentMessage, parts: list[Any]) -> tuple[Event, list[Any]]:
    """The event, and the parts that the client then has."""
    changes = growth(told.steps, message.steps)
    if parts and changes and len(changes) == 1 and replace(told, steps=message.steps) == message:
        kind = "reasoning" if changes[0].kind == "thinking" else changes[0].kind
        if kind == parts[-1]["type"] and kind in ("text", "reasoning"):
            parts[-1]["text"] += changes[0].value
            return {"type": "text", "id": message.id, "delta": changes[0].value}, parts
    return _differing_parts(message, parts)


def _differing_parts(message: AgentMessage, held: list[Any]) -> tuple[Event, list[Any]]:
    shown = ui_message(message)
    parts = shown["parts"]
    same = 0
    while same < min(len(held), len(parts)) and held[same] == parts[same]:
        same += 1
    return {
        "type": "parts",
        "id": message.id,
        "from": same,
        "parts": parts[same:],
        "metadata": shown["metadata"],
    }, parts
