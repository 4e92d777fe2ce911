"""The last day's turns as figures for each step of a chart, and when each trigger last fired."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import msgspec

from quiesce import Trigger, TurnRecord
from quiesce.contracts.agent import FILTERED_OPTION
from quiesce.contracts.names import agent_handler
from quiesce.contracts.usage import COST, TOKENS

_RANGES = {"1h": (60, 60), "6h": (72, 300), "24h": (48, 1800)}  # how many steps, and the seconds in each
_KEPT = 86400
_GROUPS = 6  # the rest are summed
_FINENESS = 1.02  # of the histogram of latencies


@dataclass(slots=True)
class _Tally:
    turns: int = 0
    failed: int = 0
    tokens: float = 0
    cost: float = 0.0
    latencies: Counter[int] = field(default_factory=Counter)

    def count(self, turn: TurnRecord) -> None:
        self.turns += 1
        self.failed += turn.status == "failed"
        self.tokens += sum(usage.amounts.get(kind, 0) for usage in turn.usage for kind in TOKENS)
        self.cost += sum(usage.amounts.get(COST, 0) for usage in turn.usage)
        self.latencies[round(math.log(max(turn.time - turn.event.time, 1e-4), _FINENESS))] += 1

    def merge(self, other: "_Tally") -> None:
        self.turns = self.turns + other.turns
        self.failed = self.failed + other.failed
        self.tokens = self.tokens + other.tokens
        self.cost = self.cost + other.cost
        self.latencies.update(other.latencies)

    def latency(self, share: float) -> float | None:
        left = share * self.turns
        for power in sorted(self.latencies):
            left = left - self.latencies[power]
            if left <= 0:
                return _FINENESS**power
        return None

    def figures(self) -> dict[str, Any]:
        sums = {"turns": self.turns, "failed": self.failed, "tokens": self.tokens, "cost": self.cost}
        return sums | {"p50": self.latency(0.5), "p95": self.latency(0.95)}


class _Range:
    """The last steps of one size, each with a tally for every handler and scope."""

    def __init__(self, clock: Callable[[], float], length: int, seconds: int) -> None:
        self.length = length
        self.seconds = seconds
        self.steps: dict[int, defaultdict[tuple[str, str], _Tally]] = {}
        self._clock = clock

    @property
    def first(self) -> int:
        return int(self._clock() // self.seconds) - self.length + 1

    def count(self, turn: TurnRecord) -> None:
        step = int(turn.time // self.seconds)
        first = self.first
        if step < first:
            return
        if step not in self.steps:
            self.steps = {kept: tallies for kept, tallies in self.steps.items() if kept >= first}
            self.steps[step] = defaultdict(_Tally)
        self.steps[step][turn.handler, turn.scope or ""].count(turn)


class Firing(msgspec.Struct):
    time: float
    session: str
    turn: int


def target_of(trigger: Trigger) -> Trigger:
    """A trigger with filters leads to those first. This is where its events go if they pass."""
    entry = trigger.options.get(FILTERED_OPTION)
    if not isinstance(entry, dict):
        return trigger
    handler = entry.get("handler") or agent_handler(entry.get("agent") or "default")
    return Trigger(trigger.name, trigger.subject, handler, entry.get("session") or "event-{id}", entry.get("scope"))


class Activity:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.firings: dict[str, Firing] = {}
        self._clock = clock
        self._targets: dict[str, list[Trigger]] = {}  # by handler
        self._ranges = {name: _Range(clock, *shape) for name, shape in _RANGES.items()}
        self._charts: dict[tuple[str, ...], tuple[float, dict[str, Any]]] = {}  # each, and until when it will do

    @property
    def since(self) -> float:
        return self._clock() - _KEPT

    def expect(self, triggers: Iterable[Trigger]) -> None:
        self._targets = {}
        for target in map(target_of, triggers):
            self._targets.setdefault(target.handler, []).append(target)

    def add(self, session: str, turns: Iterable[TurnRecord]) -> None:
        for turn in turns:
            for each in self._ranges.values():
                each.count(turn)
            for trigger in self._targets.get(turn.handler, ()) if turn.event.subject != "message" else ():
                last = self.firings.get(trigger.name)
                if trigger.matches(turn.event.subject) and not (last and last.time > turn.event.time):
                    self.firings[trigger.name] = Firing(turn.event.time, session, turn.number)

    def chart(self, span: str, by: Literal["agent", "scope"], handler: str, scope: str) -> dict[str, Any]:
        """With very many scopes this takes a while, so then it is kept for ten times as long."""
        began = anyio.current_time()
        key = (span, by, handler, scope)
        self._charts = {asked: kept for asked, kept in self._charts.items() if kept[0] > began}
        if key not in self._charts:
            chart = self._chart(span, by, handler, scope)
            self._charts[key] = began + 10 * (anyio.current_time() - began), chart
        return self._charts[key][1]

    def _chart(self, span: str, by: Literal["agent", "scope"], handler: str, scope: str) -> dict[str, Any]:
        over = self._ranges[span]
        first = over.first
        steps = over.length
        chosen = [
            (step, names[by == "scope"], tally)
            for step in range(steps)
            for names, tally in over.steps.get(first + step, {}).items()
            if handler in ("", names[0]) and scope in ("", names[1])
        ]
        turns = Counter[str]()
        for _, name, tally in chosen:
            turns[name] += tally.turns
        shown = {name for name, _ in turns.most_common(_GROUPS)}
        series = defaultdict[str | None, list[_Tally]](lambda: [_Tally() for _ in range(steps)])
        for step, name, tally in chosen:
            series[name if name in shown else None][step].merge(tally)
        names = [*sorted(shown), *([None] if None in series else [])]
        return {
            "start": first * over.seconds,
            "step": over.seconds,
            "groups": [{"name": name} | _summed(series[name]) for name in names],
            "all": _summed([_sum(each[step] for each in series.values()) for step in range(steps)]),
        }


def _sum(tallies: Iterable[_Tally]) -> _Tally:
    total = _Tally()
    for tally in tallies:
        total.merge(tally)
    return total


def _summed(steps: list[_Tally]) -> dict[str, Any]:
    return {"total": _sum(steps).figures(), "steps": [each.figures() if each.turns else None for each in steps]}
