"""Runs as demonstrations for a model to write the program from, where no plan explains them."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from quiesce.contracts.tools import Offer

from .._folder import Case, Recorded
from .._replay import leaves
from ._plan import Item, Plan, Taken
from ._runs import usual_arguments

_Run = list[list[Recorded]]


def _source(run: _Run, at: int, key: str) -> int | None:
    """The latest earlier call whose result holds all that this argument is made of."""
    wanted = [leaf for call in run[at] for leaf in leaves(call.args.get(key))]
    for before in reversed(range(at)):
        given = list(leaves([call.result for call in run[before]]))
        texts = [text for text in given if isinstance(text, str) and len(text) > 3]
        if wanted and all(
            leaf in given or (isinstance(leaf, str) and any(t in leaf or (len(leaf) > 3 and leaf in t) for t in texts))
            for leaf in wanted
        ):
            return before
    return None


def _arguments(runs: list[_Run]) -> Iterator[tuple[int, str, int | None]]:
    for at in range(len(runs[0])):
        for key in dict.fromkeys(key for run in runs for call in run[at] for key in call.args):
            sources = {_source(run, at, key) for run in runs}
            yield at, key, sources.pop() if len(sources) == 1 else None


def flow(runs: list[_Run], plan: Plan | None) -> list[str]:
    """The arguments that a plan takes from an earlier result, and those that are always made of one in some way."""
    sources = {(at, key): source for at, key, source in _arguments(runs)}
    for at, step in enumerate(plan.steps if plan else ()):
        for key, source in step.arguments.items():
            taken = step.over if isinstance(source, Item) else source
            if isinstance(taken, Taken):
                sources[at, key] = taken.step
    tools = [calls[0].tool for calls in runs[0]]
    return [f"{tools[source]} -> {tools[at]}.{key}" for (at, key), source in sources.items() if source is not None]


def cases_of(runs: list[_Run], offers: Mapping[str, Offer]) -> list[Case]:
    """An argument that varies, and that no earlier result explains, is an input."""
    inputs: list[dict[str, Any]] = [{} for _ in runs]
    for at, key, source in _arguments(runs):
        several = any(len(run[at]) > 1 for run in runs)
        values = [[call.args.get(key) for call in run[at]] if several else run[at][0].args.get(key) for run in runs]
        known = any(
            all(given[name] == value for given, value in zip(inputs, values, strict=True)) for name in inputs[0]
        )
        if source is None and not known and any(value != values[0] for value in values):
            name = key if key not in inputs[0] else f"{runs[0][at][0].tool}_{key}"
            for given, value in zip(inputs, values, strict=True):
                given[name] = value
    usual = usual_arguments(offers, tuple(calls[0].tool for calls in runs[0]))
    several = any(len(run[-1]) > 1 for run in runs)
    cases = [
        Case(
            given,
            [call for calls in run for call in calls],
            [c.result for c in run[-1]] if several else run[-1][0].result,
            usual,
        )
        for given, run in zip(inputs, runs, strict=True)
    ]
    return list({msgspec.json.encode(case.inputs): case for case in cases}.values())
