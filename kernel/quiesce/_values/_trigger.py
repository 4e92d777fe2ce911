"""The rule that sends events to a handler."""

from typing import Any

import msgspec

from ._errors import InvalidInput
from ._event import Event, check_subject, check_template, matches
from ._json import check_name, encode


def check_priority(priority: int) -> int:
    if type(priority) is not int or not -100 <= priority <= 100:
        raise InvalidInput(f"priority must be a whole number from -100 to 100, not {priority!r:.80}")
    return priority


class Trigger(msgspec.Struct, frozen=True, omit_defaults=True):
    """Sends events on a subject pattern to a handler.

    `session`, `scope` and `reply` are templates; without `session`, all events share one named after the trigger.
    `reply` is a subject that gets each turn's ending. `options` reach the handler as `turn.options`;
    its "reply" is the one that a handler passes its events on with.
    Without a `priority`, an event has 0, or that of the turn which delivers it.
    One that is `internal` does not ask a broker for its other clients' messages.
    """

    name: str
    subject: str
    handler: str
    session: str | None = None
    scope: str | None = None
    reply: str | None = None
    options: dict[str, Any] = {}
    priority: int | None = None
    internal: bool = False

    def __post_init__(self) -> None:
        check_subject(self.subject, wildcards=True)
        check_priority(self.priority or 0)
        encode(self.options, "the trigger's options")
        for template in (self.session, self.scope, self.reply):
            check_template(template or "")

    def matches(self, subject: str) -> bool:
        return matches(self.subject, subject)

    def route(self, event: Event) -> tuple[str, str | None, str | None]:
        """The session, the scope and the reply subject that it gives an event. Raises `InvalidInput` if it cannot."""
        session = self.name
        if self.session:
            session = event.render(self.session)
        check_name(session, "a session")
        check_name(self.handler, "a handler")
        scope = self.scope
        if scope:
            scope = check_name(event.render(scope), "a scope")
        reply = self.reply
        if reply:
            reply = check_subject(event.render(reply))
        return session, scope, reply
