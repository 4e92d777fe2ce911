"""One `[[triggers]]` entry."""

import re
from typing import Annotated, Any

import msgspec

from quiesce import Event, Trigger
from quiesce.contracts.agent import PROMPT_OPTION, TRUSTED_OPTION
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.names import agent_handler
from quiesce.lowlevel import Templates, check_template

FILTERS, JUDGED = "triggers.filters", "triggers.judged"  # the gate's sessions
SETTLED = "triggers.settled"  # the subject of a timer for a debounce or a batch
_IN_A_BATCH = re.compile(r"(?<!\{)\{data\.\d+\.(data\.[^{}]*)\}")  # a field of one of its events' data
_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Batch(msgspec.Struct):
    """It is delivered once it has `size` events, or `seconds` after its first."""

    seconds: Annotated[float, msgspec.Meta(gt=0)]
    size: Annotated[int, msgspec.Meta(ge=1, le=500)] = 100


class Entry(msgspec.Struct, omit_defaults=True):
    subject: str
    agent: str | None = None
    handler: str | None = None
    name: str | None = None
    session: str | None = None
    scope: str | None = None
    prompt: str | None = None
    trusted: bool = False
    reply: str | None = None
    when: str | None = None
    cooldown: _Seconds = 0.0
    rule: str | None = None
    debounce: _Seconds = 0.0
    batch: Batch | None = None
    priority: Annotated[int, msgspec.Meta(ge=-100, le=100)] | None = None
    internal: bool = False

    def __post_init__(self) -> None:
        if self.agent and self.handler:
            raise ValueError('has both "agent" and "handler". Keep one.')
        if self.batch and self.debounce:
            raise ValueError('has both "batch" and "debounce". Keep one.')
        if self.batch and re.search(r"(?<!\{)\{data\.\D", self.prompt or ""):
            raise ValueError('has a "batch", so its prompt is of a list of events: write {data} or {data.0.data}')

    @property
    def target(self) -> str:
        return self.handler or agent_handler(self.agent or "default")

    @property
    def filters(self) -> dict[str, Any]:
        names = "when", "cooldown", "rule", "debounce", "batch"
        return {name: value for name in names if (value := getattr(self, name))}

    def trigger(self) -> Trigger:
        check_template(self.prompt or "")
        options = {
            name: value for name, value in ((PROMPT_OPTION, self.prompt), (TRUSTED_OPTION, self.trusted)) if value
        }
        return Trigger(
            self.name or "",
            self.subject,
            self.target,
            self.session or "event-{id}",
            self.scope,
            self.reply,
            options,
            self.priority,
            self.internal,
        )

    def templates(self, where: str) -> Templates:
        """To be checked against the type of one event. The handler and the prompt of a batch get a list of those."""
        trigger = self.trigger()
        if not self.batch:
            return Templates(trigger.name, trigger, [self.prompt or ""], where)
        fields = [f"{{{path}}}" for path in _IN_A_BATCH.findall(self.prompt or "")]
        return Templates(trigger.name, msgspec.structs.replace(trigger, handler=""), fields, where)


def key_of(kind: str, entry: Entry, event: Event) -> str:
    """Debounce, cooldown and batch count for each session that the trigger names, or else each scope, or else all."""
    prefix = scope_prefix(event.render(entry.scope) if entry.scope else None)
    return f"{prefix}triggers/{kind}/{segment(entry.name or '')}/{segment(event.render(entry.session or ''))}"


def literal(text: str) -> str:
    """A template that gives this text."""
    return text.replace("{", "{{").replace("}", "}}")
