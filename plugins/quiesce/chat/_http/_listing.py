"""The routes around the streams: conversations, their messages, and approvals."""

from typing import Any, TypeVar

import msgspec
from starlette.responses import Response

from quiesce import InvalidInput
from quiesce.contracts.control import Question
from quiesce.shared.responses import json

from .._index import Conversation
from ._protocols import protocols_of
from ._visit import Decision, Visit

T = TypeVar("T")


class _Paging(msgspec.Struct):
    limit: int = 20
    after: str | None = None


class _Reading(msgspec.Struct):
    format: str = "quiesce"
    limit: int | None = None
    before: str | None = None


class _Description(msgspec.Struct, forbid_unknown_fields=True):
    title: str | None = None
    metadata: dict[str, Any] | None = None


class _New(_Description, forbid_unknown_fields=True):
    id: str | None = None


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    approved: bool
    answer: Any = None


async def recent(visit: Visit) -> Response:
    asked = _query(visit, _Paging)
    page = await visit.conversations.recent(limit=asked.limit, after=asked.after)
    return json({"conversations": [*map(_shown, page.conversations)], "next": page.next})


async def create(visit: Visit) -> Response:
    new = await visit.body(_New)
    return json(_shown(await visit.conversations.create(new.id, title=new.title or "", metadata=new.metadata)), 201)


async def get(visit: Visit, chat: str) -> Response:
    return json(_shown(await visit.conversations.get(chat)))


async def update(visit: Visit, chat: str) -> Response:
    change = await visit.body(_Description)
    return json(_shown(await visit.conversations.update(chat, title=change.title, metadata=change.metadata)))


async def delete(visit: Visit, chat: str) -> Response:
    await visit.conversations.delete(chat)
    return Response(status_code=204)


async def cancel(visit: Visit, chat: str) -> Response:
    await visit.body(dict)
    return json({"cancelled": await visit.conversations.cancel(chat)})


async def messages(visit: Visit, chat: str) -> Response:
    asked = _query(visit, _Reading)
    protocols = {protocol.name: protocol for protocol in protocols_of(visit.kernel)}
    if asked.format != "quiesce" and asked.format not in protocols:
        raise InvalidInput(f"format must be one of: {', '.join(['quiesce', *protocols])}")
    found = await visit.conversations.messages(chat, limit=asked.limit, before=asked.before)
    if asked.format == "quiesce":
        return json(found)
    return json([shown for message in found for shown in protocols[asked.format].show(message)])


async def questions(visit: Visit) -> Response:
    found = await visit.conversations.questions(visit.request.query_params.get("conversation"))
    return json([await _shown_question(visit, question) for question in found])


async def answer(visit: Visit, id: str) -> Response:
    given = await visit.body(_Answer)
    visit.check([Decision(await visit.open_question(id), given.approved, given.answer)])
    await visit.conversations.answer(id, given.approved, by=visit.caller.name, answer=given.answer)
    return Response(status_code=204)


def _query(visit: Visit, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(visit.request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the query does not fit: {error}") from None


def _shown(conversation: Conversation) -> dict[str, Any]:
    return {name: getattr(conversation, name) for name in ("id", "agent", "title", "metadata", "created", "updated")}


async def _shown_question(visit: Visit, question: Question) -> dict[str, Any]:
    conversation = await visit.index.of_session(question.origin)
    shown = {name: getattr(question, name) for name in ("id", "kind", "tool", "args", "expires")}
    return shown | {"conversation": conversation and conversation.id}
