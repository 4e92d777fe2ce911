"""What waits for a person: approvals and dead letters."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from quiesce import Event, InvalidInput, Kernel, admin
from quiesce.admin import DeadLetter
from quiesce.contracts.control import Question
from quiesce.shared.prompts import read_prompt

from .._access import Access
from .._causes import by_cause, summary
from .._routes import PAGE, route
from ..watching import Deployment

_LETTERS = 20  # of one cause
_REASONS = 3
_PROMPT = 600  # characters
_TURNS_BACK = 20


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    q: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = PAGE


class _Bulk(msgspec.Struct, forbid_unknown_fields=True):
    """`through` is the time of the newest letter that was shown. So a repeat passes over those that fail again."""

    action: Literal["retry", "again", "discard"]
    handler: str
    cause: str
    through: float
    q: str = ""


class Attention:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel

    @route("GET", "/page/approvals", _Search)
    async def approvals(self, query: _Search, access: Access) -> Any:
        found = [
            each
            for each in await access.questions()
            if _holds(query.q, each.id, each.tool, each.origin, each.session, each.scope, each.args)
        ]
        questions = [await with_prompt(self._kernel, each) for each in found[: query.limit]]
        return {"questions": questions, "count": len(found)}

    @route("GET", "/page/dead", _Search)
    async def dead(self, query: _Search, access: Access) -> Any:
        groups = list(by_cause(_matching(await access.dead_letters(), query.q)).items())
        shown = [summary(*group, letters) | {"letters": letters[:_LETTERS]} for group, letters in groups[: query.limit]]
        return {"groups": shown, "count": len(groups), "q": query.q}

    @route("POST", "/page/dead", _Bulk)
    async def bulk(self, order: _Bulk, access: Access) -> Any:
        groups = by_cause(_matching(await access.dead_letters(newest=True), order.q))
        again = order.action == "again"
        action = "call again" if again else order.action
        done = 0
        refusals = []
        for letter in groups.get((order.handler, order.cause), ()):  # oldest first, so a session's keep their order
            if letter.time > order.through:
                break
            try:
                async with access.acting(action, await access.scope_of_letter(letter), letter.session, letter.id):
                    if order.action == "discard":
                        await admin.discard_dead_letter(self._kernel, letter.id, time=letter.time)
                    else:
                        await admin.retry_dead_letter(self._kernel, letter.id, again=again, time=letter.time)
                done += 1
            except InvalidInput as refusal:
                refusals.append(str(refusal))
        self._deployment.dead.expire()
        return {"done": done, "left": len(refusals), "reasons": refusals[:_REASONS]}


async def with_prompt(kernel: Kernel, question: Question) -> dict[str, Any]:
    """`prompt` is the start of what began the turn that asks, and `subject` is that event's, unless it is a message."""
    event = await _event_behind(kernel, question)
    subject = event.subject if event and event.subject != "message" else None
    return msgspec.structs.asdict(question) | {"prompt": event and _in_words(event), "subject": subject}


async def _event_behind(kernel: Kernel, question: Question) -> Event | None:
    """That of the turn at the root of its family, which has ended if the call was deferred. Or else its own."""
    roots = {question.turn, question.call and question.call[0]}
    for turn in await admin.unfinished_turns(kernel, question.origin, limit=1):
        if turn.id in roots or (question.session, question.turn) in turn.children:
            return turn.event
    for record in await kernel.history(question.origin, limit=_TURNS_BACK, reverse=True):
        if record.id in roots or (question.session, question.turn) in record.children:
            return record.event
    status = await admin.session_status(kernel, question.session)
    return status.event if status.turn == question.turn else None


def _in_words(event: Event) -> str | None:
    if event.data is None:
        return None
    text = event.data if isinstance(event.data, str) else msgspec.json.encode(event.data).decode()
    if event.subject == "message" and not isinstance(event.data, str):
        with suppress(InvalidInput):
            text = read_prompt(event.data)[-1].text or "(an attachment)"
    return text if len(text) <= _PROMPT else f"{text[:_PROMPT]}…"


def _matching(letters: list[DeadLetter], text: str) -> list[DeadLetter]:
    return [each for each in letters if _holds(text, each.id, each.handler, each.session, each.error)]


def _holds(text: str, *values: Any) -> bool:
    return not text or any(text.casefold() in str(value).casefold() for value in values if value)
