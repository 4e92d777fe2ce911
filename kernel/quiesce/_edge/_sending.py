"""Publishing an event, or starting a child turn, at once and exactly once."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from .._storage._ledger import Batch, enqueue
from .._storage._state import check_key
from .._values import _json
from .._values._event import Event, snapshot
from .._values._identity import identities
from .._values._records import EVENTS, Delivery, Entry
from ._answering import answer
from ._attempt import Attempt
from ._drift import sketch
from ._frame import Frame
from ._naming import name_step
from ._performing import perform
from ._places import calling_place
from ._step import Step


class Message(NamedTuple):
    subject: str
    data: Any
    handler: str | None
    session: str | None
    reply_key: str | None
    key: str | None
    optional: bool


async def send(attempt: Attempt, parent: Frame, context: Mapping[str, Any], message: Message) -> str:
    event = Event(message.subject, snapshot(message.data))
    if message.key is None:
        given = [message.subject, message.data, message.handler, message.session]
        spelt = identities(given, [message.subject, _json.decode(event.data), message.handler, message.session])
        identity = attempt.replay.identity_of(parent, "send", spelt, {}, None)
    else:
        identity = _json.canonical(message.key)
    await attempt.flight.admit(parent)
    step = name_step(attempt, parent, "send", identity)
    step.place = calling_place() or step.place
    await perform(
        attempt, step, "send", partial(_send, attempt, step, context, message, event), entry_name=_name(event)
    )
    return step.id


def _name(event: Event) -> str:
    return f"send({event.subject})"


async def _send(
    attempt: Attempt, step: Step, context: Mapping[str, Any], message: Message, event: Event, frame: Frame
) -> None:
    if await answer(attempt, step, frame):
        return
    await attempt.begin(step, frame, message.subject)
    event = attempt.chained(event, step.id)
    frame.given = _json.decode(event.data)
    entry = step.entry(_name(event), effect="none" if message.optional else "idempotent", line=step.line())
    entry.sketch = sketch(frame.given)
    if message.handler is None:
        batch = Batch(appends=[(EVENTS, _json.dumps(event))])
    else:
        batch = _start_child(attempt, context, message, event, entry)
    await attempt.start_effect(frame, entry, batch)
    await attempt.take_turn(step)
    step.stamp(entry)
    attempt.journal.put(entry)


def _start_child(attempt: Attempt, context: Mapping[str, Any], message: Message, event: Event, entry: Entry) -> Batch:
    session = _json.check_name(message.session or f"child-{entry.id}", "a session")
    delivery = Delivery(entry.id, event, _json.check_name(message.handler or "", "a handler"), attempt.scope)
    origin = {"session": attempt.session.name, "turn": attempt.delivery.id}
    delivery.context = _json.copy_object({"origin": origin, **context}, "the context")
    delivery.reply_key = message.reply_key and check_key(message.reply_key)
    delivery.priority = attempt.delivery.priority
    entry.child = session, entry.id
    return enqueue(Batch(), session, delivery)
