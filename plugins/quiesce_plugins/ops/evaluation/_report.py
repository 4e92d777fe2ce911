"""What a run of the cases came to, and how that differs from an earlier run."""

from math import comb
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec

from quiesce import InvalidInput, Usage, convert
from quiesce.contracts.evaluation import Made
from quiesce.contracts.names import model_of
from quiesce.contracts.usage import COST, INPUT_TOKENS, TOKENS
from quiesce.shared.records import read_records

from ._noise import chance_of_amounts, chance_of_passes

_FORMAT = 1
_NOISE = 0.05


class Outcome(msgspec.Struct):
    """One run of one case. An `error` is why it could not be graded."""

    passed: bool = False
    failures: list[str] = []
    error: str | None = None
    text: str = ""
    calls: list[Made] = []
    models: list[str] = []
    unpriced: list[str] = []
    model_calls: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    judge_tokens: int = 0
    judge_cost: float = 0.0

    def charge(self, usage: list[Usage], for_tools: float) -> None:
        replies = [(model, call) for call in usage if (model := model_of(call.call)) and INPUT_TOKENS in call.amounts]
        self.models = sorted({model for model, _ in replies})
        self.unpriced = sorted({model for model, call in replies if COST not in call.amounts})
        self.model_calls = len(replies)
        self.tokens = int(sum(call.amounts.get(name, 0) for call in usage for name in TOKENS))
        self.cost = round(for_tools + sum(call.amounts.get(COST, 0) for call in usage), 8)


class Result(msgspec.Struct):
    """A case has passed if every run of it did."""

    name: str
    passed: bool
    runs: list[Outcome]

    @property
    def passes(self) -> tuple[int, int]:
        return sum(run.passed for run in self.runs), len(self.runs)

    def mean(self, figure: str) -> float:
        return fmean(getattr(run, figure) for run in self.runs)


class Change(msgspec.Struct):
    """`chance` is how often luck alone would give a difference as large."""

    before: float
    now: float
    chance: float
    verdict: Literal["better", "worse", "within noise", "the same"]


class Moved(msgspec.Struct):
    name: str
    before: tuple[int, int]
    now: tuple[int, int]


class Comparison(msgspec.Struct):
    """Over the cases that both runs have. Each figure is a mean for one run of a case."""

    cases: int
    figures: dict[str, Change]
    better: list[Moved]
    worse: list[Moved]
    added: list[str]
    removed: list[str]


class Report(msgspec.Struct, kw_only=True):
    format: int
    passed: int
    total: int
    repeat: int
    pass_k: dict[int, float]
    tokens: int
    cost: float
    seconds: float
    judge_tokens: int
    judge_cost: float
    unpriced: list[str]
    scripted: list[str]
    comparison: Comparison | None = None
    cases: list[Result]


def summarise(results: list[Result], seconds: float, scripted: list[str]) -> Report:
    runs = [run for result in results for run in result.runs]
    repeat = len(results[0].runs)
    return Report(
        format=_FORMAT,
        passed=sum(result.passed for result in results),
        total=len(results),
        repeat=repeat,
        # The chance that k runs of a case all pass, from every way of picking k of its runs.
        pass_k={
            k: round(fmean(comb(r.passes[0], k) / comb(repeat, k) for r in results), 4) for k in range(1, repeat + 1)
        },
        tokens=sum(run.tokens for run in runs),
        cost=round(sum(run.cost for run in runs), 6),
        seconds=round(seconds, 3),
        judge_tokens=sum(run.judge_tokens for run in runs),
        judge_cost=round(sum(run.judge_cost for run in runs), 6),
        unpriced=sorted({model for run in runs for model in run.unpriced}),
        scripted=scripted,
        cases=results,
    )


def read_report(path: Path) -> Report:
    records, problems = read_records(path)
    stored = records[0][1] if len(records) == 1 and not problems else None
    if isinstance(stored, dict) and isinstance(stored.get("format"), int) and stored["format"] > _FORMAT:
        raise InvalidInput(f"{path} was written by a newer quiesce: upgrade this one")
    try:
        report: Report = convert(stored, Report)
    except InvalidInput:
        raise InvalidInput(f"{path} is not a report: write one with `quiesce eval FILE --out REPORT`") from None
    report.cases = [result for result in report.cases if result.runs]
    return report


def compare(earlier: Report, report: Report) -> Comparison:
    before, now = ({result.name: result for result in each.cases} for each in (earlier, report))
    pairs = [(before[name], result) for name, result in now.items() if name in before]
    figures = {}
    for figure in ("passed", "tokens", "cost", "seconds"):
        means = [(old.mean(figure), new.mean(figure)) for old, new in pairs]
        if figure == "passed":
            chance = chance_of_passes([(old.passes, new.passes) for old, new in pairs])
        else:
            chance = chance_of_amounts([new - old for old, new in means])
        old_mean, new_mean = (round(fmean(side), 8) for side in zip(*means, strict=True))
        change = figures[figure] = Change(old_mean, new_mean, round(chance, 4), "the same")
        if old_mean != new_mean:
            improved = (new_mean > old_mean) == (figure == "passed")
            change.verdict = "within noise" if chance >= _NOISE else "better" if improved else "worse"
    moved = [(new.mean("passed") - old.mean("passed"), Moved(new.name, old.passes, new.passes)) for old, new in pairs]
    return Comparison(
        cases=len(pairs),
        figures=figures,
        better=[case for gain, case in moved if gain > 0],
        worse=[case for gain, case in moved if gain < 0],
        added=[name for name in now if name not in before],
        removed=[name for name in before if name not in now],
    )
