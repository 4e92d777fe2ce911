"""One scope's conversations."""

import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
from msgspec.structs import replace

from quiesce import InvalidInput, Kernel, admin
from quiesce.contracts.client_tools import CLIENT_TOOLS, ClientCall
from quiesce.contracts.control import Question
from quiesce.contracts.keys import segment
from quiesce.contracts.messages import Image, Message
from quiesce.contracts.names import agent_handler, agent_of
from quiesce.lowlevel import check_context, check_name, copy_json, copy_json_object, dump_json
from quiesce.shared.client_calls import ClientCalls, read_client_tools
from quiesce.shared.prompts import Revision, is_revision, read_prompt, with_files_as_text

from ._desk import Desk
from ._exchanges import HIDDEN, Exchange, event_id, exchanges
from ._following import Following
from ._index import Conversation, Index, NotFound, Page
from ._messages import AgentMessage, UserMessage, with_client_calls, with_questions

_LONGEST_NAME = 200  # of an id or a title
_LARGEST_METADATA = 16 << 10
_LARGEST_PAGE = 200
_TITLE = 60  # characters of the first message
_GLIMPSE = 0.3  # seconds for a running turn's worker to say what it has shown

Context = Mapping[str, Any] | None


class Conversations:
    """Each is a session with a title and a place in a list. Nothing of another scope can be reached through this."""

    def __init__(self, kernel: Kernel, scope: str | None = None, *, headers: Mapping[str, str] | None = None) -> None:
        self._kernel = kernel
        self._headers = headers  # of each message's event, such as a `traceparent`
        self._scope = None if scope is None else check_name(scope, "a scope")
        self._index = Index(kernel, scope)
        self._desk = Desk(kernel)

    # The list

    async def recent(self, *, limit: int = 20, after: str | None = None) -> Page:
        """The last to get a message comes first."""
        if not 1 <= limit <= _LARGEST_PAGE:
            raise InvalidInput(f"limit must be from 1 to {_LARGEST_PAGE}")
        return await self._index.page(limit, after)

    async def get(self, id: str) -> Conversation:
        found = await self._index.get(id)
        if found is None:
            raise _no_conversation(id)
        return found

    async def create(
        self, id: str | None = None, *, agent: str = "default", title: str = "", metadata: Context = None
    ) -> Conversation:
        """Start an empty one. If there is one with that id, it is returned as it is."""
        described = _described(title, metadata)
        new = replace(await self._new(secrets.token_hex(8) if id is None else id, agent), **described)
        return await self._index.change(new.id, lambda old: old or new) or new

    async def update(self, id: str, *, title: str | None = None, metadata: Context = None) -> Conversation:
        """Rename it, or replace its metadata."""
        described = _described(title, metadata)
        changed = await self._index.change(id, lambda old: old and replace(old, **described))
        if changed is None:
            raise _no_conversation(id)
        return changed

    async def delete(self, id: str) -> None:
        """Stop its turns, and remove it with its children. If this is interrupted, it can be done again."""
        doomed = await self._index.change(id, lambda old: old and replace(old, deleting=True))
        if doomed is None:
            raise _no_conversation(id)
        with suppress(InvalidInput):  # it has had no message, or someone else was quicker
            await admin.delete_session(self._kernel, doomed.session)
        await self._index.change(id, lambda old: None)

    async def adopt(self, session: str, *, title: str = "") -> Conversation:
        """List a session of this scope that was started some other way. Its name becomes its id."""
        status = await admin.session_status(self._kernel, session)
        if status.state == "empty" or status.scope != self._scope:
            raise NotFound(f'there is no session "{session}" in this scope')
        found = await self._index.of_session(session)
        if found:
            return found
        agent = agent_of(status.handler or "") or "default"
        time = status.time or self._kernel.clock()
        new = replace(await self._new(session, agent), session=session, created=time, updated=time)
        new = replace(new, **_described(title, None))
        found = await self._index.change(session, lambda old: old or new) or new
        if found.session != session:
            raise InvalidInput(f'there is already another conversation "{session}"')
        return found

    async def forget(self, session: str, *, unless_used: bool = False) -> None:
        """Take a session off the list, and leave the session itself alone. With `unless_used`, not if it has a turn."""
        found = await self._index.of_session(session)
        if found is None or found.deleting:
            return
        if not unless_used:
            await self._index.change(found.id, lambda old: None if old and old.session == session else old)
        elif (await admin.session_status(self._kernel, session)).turn is None:
            # A message that is sent from here on changes the entry afterwards, or else writes it again.
            await self._index.change(found.id, lambda old: None if old == found else old)

    # Talking

    async def send(
        self, id: str, prompt: Any, *, agent: str | None = None, message_id: str | None = None, context: Context = None
    ) -> str:
        """Add a message, or a history, and return the id of the answer. The first one creates the conversation.

        The same message under the same `message_id` adds nothing, and gives the same answer.
        """
        data = copy_json(prompt, "the message")
        if is_revision(data):
            raise InvalidInput("to revise a conversation, use edit or regenerate")
        title = _title_of(_checked(data, context)[0])
        if message_id is not None:
            _check_id(message_id, "a message's id")
        if agent:
            _check_id(agent, "an agent")
        listed = await self._index.get(id)
        known = listed or await self._new(id, agent or "default")
        return await self._send(known, data, agent, context, message_id, title, is_listed=listed is not None)

    async def edit(
        self, id: str, message_id: str, content: Any, *, agent: str | None = None, context: Context = None
    ) -> str:
        """Replace a message and drop all after it, in one turn. A user's is answered anew. Returns that turn's id."""
        said, *others = _checked(copy_json(content, "the message"), context)
        if others:
            raise InvalidInput("an edit takes one message")
        conversation = await self.get(id)
        exchange, at = await self._find(conversation, message_id)
        old = exchange.entries[at].message
        answer = exchange.entries[-1].message
        unchanged = isinstance(old, UserMessage) and old.content == said.content
        if unchanged and isinstance(answer, AgentMessage) and not answer.ended:  # the same edit, sent again
            return answer.id
        new = Message("user" if isinstance(old, UserMessage) else "assistant", said.content)
        messages = [*exchange.prompt[: exchange.entries[at].start], new]
        ids = [entry.message.id for entry in exchange.entries[: at + 1]]
        revision = Revision(exchange.since, messages, ids, is_edit=isinstance(old, UserMessage))
        return await self._revise(conversation, exchange, revision, agent, context)

    async def regenerate(
        self, id: str, message_id: str | None = None, *, agent: str | None = None, context: Context = None
    ) -> str:
        """Answer a user's message anew, or replace an answer: by default the last. All after it is dropped."""
        check_context(context or {})
        conversation = await self.get(id)
        exchange, at = await self._find(conversation, message_id)
        kept = at + 1 if isinstance(exchange.entries[at].message, UserMessage) else at
        if not kept:
            raise InvalidInput("that message answers nothing, so it cannot be made again")
        end = exchange.entries[kept].start if kept < len(exchange.entries) else None
        ids = [entry.message.id for entry in exchange.entries[:kept]]
        revision = Revision(exchange.since, exchange.prompt[:end], ids)
        return await self._revise(conversation, exchange, revision, agent, context)

    async def cancel(self, id: str) -> bool:
        """Stop the turn in progress and those that are queued. False if there was none."""
        return await self._cancel_all((await self.get(id)).session)

    # Reading

    async def messages(
        self,
        id: str,
        *,
        limit: int | None = None,
        before: str | None = None,
        since: str | None = None,
        live: bool = True,
    ) -> list[UserMessage | AgentMessage]:
        """Oldest first, with the turn in progress and those that are queued: all, or the last `limit` `before` an id.

        With `since`, they begin with that message, if the conversation has it.
        Unless `live`, a running turn's worker is not asked, and its answer is as it stood at its last wait.
        """
        if limit is not None and limit < 1:
            raise InvalidInput("limit must be at least 1")
        conversation = await self.get(id)
        found = list[UserMessage | AgentMessage]()
        async with aclosing(exchanges(self._kernel, conversation)) as newest_first:
            async for exchange in newest_first:
                for message, _ in reversed(exchange.entries):
                    if before is None and message.id != HIDDEN:
                        found.append(message)
                    elif message.id == before:
                        before = None
                ids = [entry.message.id for entry in exchange.entries]
                if since and since in ids:
                    del found[next((at + 1 for at, each in enumerate(found) if each.id == since), 0) :]
                    break
                if limit and len(found) >= limit:
                    break
        if before is not None:
            raise NotFound(f'there is no message "{before}" in this conversation')
        answers = [message for message in found if isinstance(message, AgentMessage)]
        may_have_asked = any(not each.ended or any(step.tools for step in each.steps) for each in answers)
        asked = await self._desk.asked(conversation.session, self._scope) if may_have_asked else []
        may_call_client = any(not each.ended and each.steps for each in answers)
        in_client = await self._client_calls(conversation).list_open() if may_call_client else []
        for at, message in enumerate(found := found[:limit]):
            if isinstance(message, AgentMessage):
                running = live and message.status == "running"
                stored = with_client_calls(with_questions(message, asked), in_client)
                found[at] = await self._glimpse(id, message) if running else stored
        return found[::-1]

    async def in_progress(self, id: str) -> str | None:
        """The id of the first answer that has not ended, if there is one."""
        unfinished = await admin.unfinished_turns(self._kernel, (await self.get(id)).session)
        return next((turn.id for turn in unfinished if agent_of(turn.handler)), None)

    @asynccontextmanager
    async def follow(self, id: str, answer: str) -> AsyncIterator[AsyncIterator[AgentMessage]]:
        """An answer as it grows, from any process and at any time. Each value replaces the one before, which it nearly
        always extends. The last is what was committed, unless a person or the client must first answer."""
        conversation = await self.get(id)
        async with self._kernel.follow(conversation.session, answer, through_waits=True) as stream:
            yield await Following(self._kernel, self._scope, conversation, stream).load()

    # Questions

    async def questions(self, id: str | None = None) -> list[Question]:
        """The open approvals and questions of one conversation and its children, or of all on the list."""
        origin = None if id is None else (await self.get(id)).session
        pending = await self._desk.pending(origin, scope=self._scope)
        return [each for each in pending if await self._is_ours(each)]

    async def question(self, id: str) -> Question:
        """An open approval or question of one of these conversations."""
        found = await self._desk.find(id)
        if not found or not await self._is_ours(found):
            raise NotFound(f'"{id:.80}" is not open: it is unknown, answered or expired, or its turn has ended')
        return found

    async def answer(self, question: str, approved: bool, *, by: str, answer: Any = None) -> None:
        """`answer` is the reply to a question, or the reason for a denial."""
        await self.question(question)
        await self._desk.answer(question, approved, by=by, answer=answer)

    async def give_result(self, id: str, call: ClientCall, result: Any, *, is_error: bool = False) -> bool:
        """Answer one of a message's `client_calls`, with text or JSON. False if it has had a result already."""
        text = result if isinstance(result, str) else dump_json(copy_json(result, "the result")).decode()
        return await self._client_calls(await self.get(id)).give_result(call, text, is_error=is_error)

    def _client_calls(self, conversation: Conversation) -> ClientCalls:
        return ClientCalls(self._kernel, self._scope, conversation.session)

    async def _is_ours(self, question: Question) -> bool:
        """One that a trigger's session asks, or one about a call's unknown outcome, is for an operator."""
        if question.scope != self._scope or question.kind == "unknown":
            return False
        return await self._index.of_session(question.origin) is not None

    async def _new(self, id: str, agent: str) -> Conversation:
        name = segment(_check_id(id, "a conversation's id"))
        now = self._kernel.clock()
        nonce = secrets.token_hex(6)
        # A caller chooses the id, so a name made of that alone could be one that a trigger will use later.
        session = f"chat-{nonce}/{name}"
        if self._scope is not None:
            plain = f"chat/{segment(self._scope)}/{name}"
            if (await admin.session_status(self._kernel, plain)).state == "empty":
                session = plain
        return Conversation(
            id=id, session=session, agent=_check_id(agent, "an agent"), created=now, updated=now, nonce=nonce
        )

    async def _send(
        self,
        known: Conversation,
        data: Any,
        agent: str | None,
        context: Context,
        message_id: str | None,
        title: str,
        *,
        is_listed: bool,
    ) -> str:
        def used(old: Conversation | None) -> Conversation:
            old = old or known
            return replace(
                old, agent=agent or old.agent, title=old.title or title, updated=self._kernel.clock(), deleting=False
            )

        # A listed one is touched after its message is stored, since retention may be taking it off the list just now.
        is_listed = is_listed and not known.deleting
        if not is_listed:
            known = await self._index.change(known.id, used) or known
        handler = agent_handler(agent or known.agent)
        once = message_id and event_id(known, message_id, data)
        _, turn = await self._kernel.send(
            handler,
            data,
            session=known.session,
            scope=self._scope,
            id=once,
            context=context,
            priority=1,
            headers=self._headers,
        )
        if is_listed:
            with anyio.CancelScope(shield=True):
                await self._index.change(known.id, lambda old: old if old and old.deleting else used(old))
        return turn

    async def _find(self, conversation: Conversation, message_id: str | None) -> tuple[Exchange, int]:
        async with aclosing(exchanges(self._kernel, conversation)) as newest_first:
            async for exchange in newest_first:
                for at in reversed(range(len(exchange.entries))):
                    if message_id in (None, exchange.entries[at].message.id):
                        return exchange, at
        raise NotFound(f'there is no message "{message_id or ""}" in this conversation')

    async def _revise(
        self,
        conversation: Conversation,
        exchange: Exchange,
        revision: Revision,
        agent: str | None,
        context: Context,
    ) -> str:
        data = copy_json(revision, "the message")
        _checked(data, context)
        unfinished = [turn.id for turn in await admin.unfinished_turns(self._kernel, conversation.session)]
        await self._cancel_all(
            conversation.session, unfinished.index(exchange.turn) if exchange.turn in unfinished else 0
        )
        return await self._send(conversation, data, agent, context, None, "", is_listed=True)

    async def _cancel_all(self, session: str, start: int = 0) -> bool:
        """The last first, so that none begins because the one before it has gone."""
        unfinished = (await admin.unfinished_turns(self._kernel, session))[start:]
        return any([await self._kernel.cancel(session, turn.id) for turn in reversed(unfinished)])

    async def _glimpse(self, id: str, message: AgentMessage) -> AgentMessage:
        async with self.follow(id, message.id) as values:
            message = await anext(values)
            with anyio.move_on_after(_GLIMPSE):
                message = await anext(values, message)
        return message


def _checked(data: Any, context: Context) -> list[Message]:
    """What the turn would refuse is refused here, before anything is stored."""
    read_client_tools(check_context(context or {}).get(CLIENT_TOOLS, []))
    messages = read_prompt(data)
    for message in messages:
        with_files_as_text(message)
    return messages


def _title_of(first: Message) -> str:
    files = (block.name for block in first.content if isinstance(block, Image))
    opening = _one_line(first.text) or _one_line(" ".join(files))
    return opening if len(opening) <= _TITLE else opening[: _TITLE - 1] + "…"


def _one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def _check_id(text: str, what: str) -> str:
    if isinstance(text, str) and not 0 < len(text) <= _LONGEST_NAME:
        raise InvalidInput(f"{what} must have at least one character, and at most {_LONGEST_NAME}")
    return check_name(text, what)


def _described(title: str | None, metadata: Context) -> dict[str, Any]:
    described: dict[str, Any] = {}
    if title is not None:
        described["title"] = _one_line(title) and _check_id(_one_line(title), "a title")
    if metadata is not None:
        described["metadata"] = copy_json_object(dict(metadata), "the metadata")
        if len(dump_json(described["metadata"])) > _LARGEST_METADATA:
            raise InvalidInput(f"the metadata may take at most {_LARGEST_METADATA >> 10} KiB")
    return described


def _no_conversation(id: str) -> NotFound:
    return NotFound(f'there is no conversation "{id:.{_LONGEST_NAME}}"')
