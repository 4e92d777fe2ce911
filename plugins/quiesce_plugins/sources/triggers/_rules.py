"""Plain-language rules that watch a conversation's own messages."""

from typing import Any, Literal

import msgspec

from quiesce import CallError, Turn
from quiesce.contracts import outputs
from quiesce.contracts.context import AGENT
from quiesce.contracts.marking import mark
from quiesce.contracts.messages import Aside, Message, Text

from ._judge import judge


class Rule(msgspec.Struct):
    rule: str
    on: Literal["user", "assistant"] = "user"
    agent: str | None = None
    context: str | None = None
    tool: str | None = None
    args: dict[str, Any] = {}
    retract: str | None = None
    follow_up: str | None = None

    def __post_init__(self) -> None:
        allowed = ("context", "tool") if self.on == "user" else ("tool", outputs.RETRACT, "follow_up")
        actions = [name for name in ("context", "tool", outputs.RETRACT, "follow_up") if getattr(self, name)]
        if len(actions) != 1 or actions[0] not in allowed:
            raise ValueError(f'a rule on "{self.on}" messages needs exactly one of: {", ".join(allowed)}')


class Watcher:
    def __init__(self, rules: list[Rule], model: str) -> None:
        self._rules = rules
        self._model = model

    async def interject(self, turn: Turn, messages: list[Message], step: int, answered: bool) -> list[Message]:
        if not self._rules or (step and not answered):
            return []
        role = "assistant" if answered else "user"
        rules = [rule for rule in self._rules if rule.on == role and rule.agent in (None, turn.context.get(AGENT))]
        if not rules or messages[-1].role != role or not messages[-1].text:
            return []
        verdicts = await judge(turn, self._model, [rule.rule for rule in rules], messages[-1].text)
        holding = [rule for rule, holds in zip(rules, verdicts, strict=True) if holds]
        # Each step adds at most a reply and one message in answer to it, so this reaches back over the turn.
        said = "".join(message.text for message in messages[-2 * step - 1 :] if message.role == "user")
        notes = [note for rule in holding if (note := await self._act(turn, rule, said))]
        if any(rule.retract for rule in holding):
            return [Aside("user", [Text("\n".join(notes))], "retract")]
        return [Message("user", [Text("\n".join(notes))])] if notes else []

    async def _act(self, turn: Turn, rule: Rule, said: str) -> str | None:
        if rule.retract:
            turn.output(outputs.RETRACT, rule.retract)
            return f"[Your last reply was withheld. {rule.retract} Reply again.]"
        if rule.tool:
            try:
                result = msgspec.json.encode(await turn.call(rule.tool, rule.args)).decode()
            except CallError as error:
                result = f"failed: {error}"
            return f"[{rule.tool} was run: {mark(result)}]" if rule.on == "user" else None
        note = f"[{rule.context or rule.follow_up}]"
        return None if rule.follow_up and note in said else note
