"""What some turns add up to."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from quiesce import TurnRecord, Usage
from quiesce.contracts.usage import COST, INPUT_TOKENS, TOKENS

_FINENESS = 1.02  # of the histogram of latencies


@dataclass(slots=True)
class Figures:
    turns: int = 0
    failed: int = 0
    tokens: float = 0
    cost: float = 0.0
    unpriced: int = 0  # replies of models that have no price, which `cost` therefore lacks
    unfinished: int = 0  # turns whose spend so far is counted
    latencies: Counter[int] = field(default_factory=Counter)

    def count(self, turn: TurnRecord) -> None:
        self.turns += 1
        self.failed += turn.status == "failed"
        self.latencies[round(math.log(max(turn.time - turn.event.time, 1e-4), _FINENESS))] += 1

    def spend(self, usage: Iterable[Usage]) -> None:
        for each in usage:
            tokens = sum(each.amounts.get(kind, 0) for kind in TOKENS)
            self.tokens += tokens
            self.cost += each.amounts.get(COST, 0)
            self.unpriced += bool(tokens) and INPUT_TOKENS in each.amounts and COST not in each.amounts

    def merge(self, other: "Figures") -> None:
        self.turns += other.turns
        self.failed += other.failed
        self.tokens += other.tokens
        self.cost += other.cost
        self.unpriced += other.unpriced
        self.unfinished += other.unfinished
        self.latencies.update(other.latencies)

    def latency(self, share: float) -> float | None:
        left = share * self.turns
        for power in sorted(self.latencies):
            left -= self.latencies[power]
            if left <= 0:
                return _FINENESS**power
        return None

    def as_dict(self) -> dict[str, Any]:
        sums = {name: getattr(self, name) for name in ("turns", "failed", "tokens", "cost", "unpriced", "unfinished")}
        return sums | {"p50": self.latency(0.5), "p95": self.latency(0.95)}


def total_of(parts: Iterable[Figures]) -> Figures:
    total = Figures()
    for each in parts:
        total.merge(each)
    return total
