"""What is known of one agent: its rules, and counts. Workers each add their own counts to the stored ones."""

from collections.abc import Iterator
from typing import TypeVar

import msgspec

from ._calls import Call
from ._rules import ANY_EFFECT, Rule

MOST_RULES = 400
_MOST_TOOLS = 400
_MEMORY = 60  # trials of a rule. Older ones fade, so that a rule which has ceased to pay is soon stopped.
_MEMORY_OF_FAILURES = 20
_MEMORY_OF_SIZES = 200  # calls of a tool, or conversations


class Tally(msgspec.Struct, omit_defaults=True):
    """Of one rule. A trial is a read that it called for and that was not made, so that the model could ask for it."""

    trials: float = 0
    asked: float = 0  # of those
    spared: float = 0  # model calls that did nothing but ask for them
    early: float = 0  # requests that came between, and would have carried the result for nothing
    attempts: float = 0  # to read ahead, of late
    failures: float = 0  # of those: it gave nothing, or the model asked for it all the same
    made: float = 0  # reads, ahead of the model
    asked_again: float = 0  # of those
    failed: float = 0
    hits: float = 0  # this and the rest are estimates, from the rule's rate at the time
    wasted_tokens: float = 0
    saved_calls: float = 0
    saved_dollars: float = 0


class Use(msgspec.Struct):
    """Of one tool."""

    calls: float = 0  # that the model asked for
    results: float = 0
    tokens: float = 0  # of those


class Talk(msgspec.Struct):
    conversations: float = 0
    replies: float = 0


Counts = TypeVar("Counts", Tally, Use, Talk)


def _add(total: Counts, more: Counts) -> None:
    for name in total.__struct_fields__:
        setattr(total, name, getattr(total, name) + getattr(more, name))


def _fade(counts: Counts, names: tuple[str, ...], most: float) -> None:
    """Scale some counts down together, until the first is at most `most`."""
    scale = most / max(getattr(counts, names[0]), most)
    for name in names:
        setattr(counts, name, getattr(counts, name) * scale)


class Stored(msgspec.Struct):
    agent: str = ""
    rules: list[tuple[Rule, Tally]] = []
    tools: dict[str, Use] = {}
    talk: Talk = msgspec.field(default_factory=Talk)
    format: int = 1


class Evidence:
    def __init__(self, stored: Stored | None = None) -> None:
        stored = stored or Stored()
        self.rules = dict(stored.rules)
        self.tools = stored.tools
        self.talk = stored.talk

    def stored(self, agent: str) -> Stored:
        return Stored(agent, [*self.rules.items()], self.tools, self.talk)

    def tally(self, rule: Rule) -> Tally:
        return self.rules.setdefault(rule, Tally())

    def use(self, tool: str) -> Use:
        return self.tools.setdefault(tool, Use())

    def rules_after(self, call: Call) -> Iterator[Rule]:
        for rule in self.rules:
            if rule.after == call.name or (rule.after == ANY_EFFECT and not call.is_read):
                yield rule

    def add(self, more: "Evidence") -> None:
        for rule, tally in more.rules.items():
            _add(self.tally(rule), tally)
            _fade(self.rules[rule], ("trials", "asked", "spared", "early"), _MEMORY)
            _fade(self.rules[rule], ("attempts", "failures"), _MEMORY_OF_FAILURES)
        for tool, use in more.tools.items():
            _add(self.use(tool), use)
            _fade(self.tools[tool], ("results", "tokens"), _MEMORY_OF_SIZES)
        _add(self.talk, more.talk)
        _fade(self.talk, ("conversations", "replies"), _MEMORY_OF_SIZES)
        if len(self.rules) > MOST_RULES:
            self.rules = dict(sorted(self.rules.items(), key=_promise, reverse=True)[:MOST_RULES])
        if len(self.tools) > _MOST_TOOLS:
            self.tools = dict(sorted(self.tools.items(), key=lambda each: -each[1].calls)[:_MOST_TOOLS])


def _promise(each: tuple[Rule, Tally]) -> float:
    return each[1].spared / (each[1].trials + 1)
