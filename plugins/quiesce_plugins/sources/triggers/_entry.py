"""One `[[triggers]]` entry."""

from typing import Annotated, Any

import msgspec

from quiesce import Trigger
from quiesce.contracts.agent import PROMPT_OPTION, TRUSTED_OPTION
from quiesce.contracts.names import agent_handler

_Seconds = Annotated[float, msgspec.Meta(ge=0)]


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

    def __post_init__(self) -> None:
        if self.agent and self.handler:
            raise ValueError('has both "agent" and "handler". Keep one.')

    @property
    def target(self) -> str:
        return self.handler or agent_handler(self.agent or "default")

    @property
    def filters(self) -> dict[str, Any]:
        return {name: value for name in ("when", "cooldown", "rule", "debounce") if (value := getattr(self, name))}

    def trigger(self) -> Trigger:
        options = {
            name: value for name, value in ((PROMPT_OPTION, self.prompt), (TRUSTED_OPTION, self.trusted)) if value
        }
        return Trigger(
            self.name or "", self.subject, self.target, self.session or "event-{id}", self.scope, self.reply, options
        )
