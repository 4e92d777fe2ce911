"""Reading a session's turns as a conversation, newest first, past those that an edit has replaced."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from quiesce import InvalidInput, Kernel, TurnRecord
from quiesce.admin import UnfinishedTurn, unfinished_turns
from quiesce.contracts.control import JOB_FINISHED
from quiesce.contracts.marking import unmark
from quiesce.contracts.messages import MESSAGE, Image, Message, Text
from quiesce.contracts.names import agent_of
from quiesce.lowlevel import digest, dump_json
from quiesce.shared.conversation import Edits, logged_message
from quiesce.shared.prompts import Revision, read_prompt, revision_in
from quiesce.shared.refusals import notices_in

from ._index import Conversation
from ._messages import AgentMessage, Draft, Step, UserMessage

_PAGE = 64
HIDDEN = ""  # the id of a prompt that no person wrote


class Entry(NamedTuple):
    message: UserMessage | AgentMessage
    start: int  # of what it holds, in the turn's prompt


class Exchange(NamedTuple):
    turn: str
    since: str  # the turn that an edit of this one goes back to before: itself, or what it replaced
    prompt: list[Message]
    entries: list[Entry]  # those of the prompt, then the answer, if it asks for one


def event_id(conversation: Conversation, message_id: str, data: Any) -> str:
    """Other words under an id that has been used are another message, and must not be taken for a repeat."""
    return f"{message_id}@{conversation.nonce}{digest(dump_json(data))}"


async def exchanges(kernel: Kernel, conversation: Conversation) -> AsyncGenerator[Exchange, None]:
    edits = Edits()
    seen = set[str]()
    async for turn in turns(kernel, conversation.session):
        if turn.id in seen:  # a dead letter that has been retried
            continue
        seen.add(turn.id)
        if edits.has_dropped(turn.id):
            continue
        exchange = exchange_of(conversation, turn)
        replaces = exchange.since if exchange and exchange.since not in seen else None
        if edits.stands(turn.id, replaces) and exchange:
            yield exchange


async def turns(kernel: Kernel, session: str) -> AsyncGenerator[TurnRecord | UnfinishedTurn, None]:
    """Newest first. The inbox is read first, so a turn that ends meanwhile is seen twice and not missed."""
    unfinished = await unfinished_turns(kernel, session)
    page = await kernel.history(session, limit=len(unfinished) + 1, reverse=True)
    ended = {record.id for record in page if record.status != "failed"}  # one that failed may be under way again
    for turn in reversed(unfinished):
        if turn.id not in ended:
            yield turn
    while page:
        for record in page:
            yield record
        page = await kernel.history(session, before=page[-1].position, limit=_PAGE, reverse=True)


async def find_turn(
    kernel: Kernel, session: str, id: str, *, ended: bool = False
) -> TurnRecord | UnfinishedTurn | None:
    async with aclosing(turns(kernel, session)) as newest_first:
        async for turn in newest_first:
            if turn.id == id and (isinstance(turn, TurnRecord) or not ended):
                return turn
    return None


def exchange_of(conversation: Conversation, turn: TurnRecord | UnfinishedTurn) -> Exchange | None:
    """None for a turn that is no part of the conversation, such as a compaction."""
    prompt, revision, ids = _prompt_of(conversation, turn)
    never_began = isinstance(turn, TurnRecord) and not any(entry.kind == MESSAGE for entry in turn.log)
    if revision and never_began:  # it has replaced nothing. What was typed stays, as a message that got no answer.
        prompt = prompt[-1:] if revision.is_edit else []
        revision = None
        ids = []
    if not prompt:
        return None
    entries: list[Entry] = []
    agent = agent_of(turn.handler) or conversation.agent
    draft = Draft(agent)

    def next_id() -> str:
        return ids[len(entries)] if len(entries) < len(ids) else f"{turn.id}-{len(entries)}"

    for at, message in enumerate(prompt):
        if message.role == "assistant" and not (entries and isinstance(entries[-1].message, AgentMessage)):
            draft = Draft(agent)
            entries.append(Entry(AgentMessage(next_id(), "committed", agent, imported=True), at))
        draft.say(message)
        if entries and isinstance(entries[-1].message, AgentMessage):
            entries[-1] = Entry(replace(entries[-1].message, steps=draft.steps), entries[-1].start)
        if message.role == "user" and (said := [each for each in message.content if isinstance(each, Text | Image)]):
            entries.append(Entry(UserMessage(next_id(), said), at))
    if prompt[-1].role == "user":
        entries.append(Entry(answer_of(turn, agent, prompt), len(prompt)))
    return Exchange(turn.id, revision.replaces if revision else turn.id, prompt, entries)


def answer_of(turn: TurnRecord | UnfinishedTurn, agent: str, prompt: list[Message]) -> AgentMessage:
    draft = Draft(agent)
    imported = sum(message.role == "assistant" for message in prompt)
    draft.read(turn.log, skipped=imported, ended=isinstance(turn, TurnRecord))
    if isinstance(turn, UnfinishedTurn):
        return AgentMessage(turn.id, turn.state, draft.agent, draft.steps)
    result = turn.result if isinstance(turn.result, dict) else {}
    error = turn.error if turn.status == "failed" else None
    steps = draft.steps
    notices = notices_in(turn.log)
    if notices:  # as text, which every client shows
        steps = (*steps, Step(draft.agent, text="\n\n".join(notices)))
    return AgentMessage(
        turn.id, turn.status, draft.agent, steps, error, result.get("output"), stop=result.get("stop", "end")
    )


def _prompt_of(
    conversation: Conversation, turn: TurnRecord | UnfinishedTurn
) -> tuple[list[Message], Revision | None, list[str]]:
    """From the event where it can be, which is there before the turn begins and holds files as they were sent."""
    event = turn.event
    if event.subject == JOB_FINISHED and agent_of(turn.handler):
        return _logged_prompt(turn) or [Message("user", [Text(JOB_FINISHED)])], None, [HIDDEN]
    if event.subject == "message" and agent_of(turn.handler):
        with suppress(InvalidInput):
            prompt = read_prompt(event.data)
            revision = revision_in(event.data)
            given, is_ours, _ = event.id.rpartition(f"@{conversation.nonce}")
            return prompt, revision, revision.ids if revision else [given] if is_ours else []
    return [Message("user", [Text(unmark(each.text))]) for each in _logged_prompt(turn)], None, []


def _logged_prompt(turn: TurnRecord | UnfinishedTurn) -> list[Message]:
    """What the user's side said last before the first reply. A briefing's news may come before it."""
    prompt: list[Message] = []
    for message in filter(None, map(logged_message, turn.log)):
        if message.role != "user":
            break
        prompt = [message]
    return prompt
