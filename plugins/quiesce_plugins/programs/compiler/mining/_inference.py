"""Choosing a plan, a step at a time: of the ways to explain each argument, the one that holds in most runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quiesce.contracts.tools import Offer
from quiesce.shared.schemas import fields_of

from .._folder import Recorded
from .._replay import Differs
from ._plan import EACH, MISSING, VALUES, Fewer, Given, Item, Path, Plan, Step, Taken, canonical
from ._runs import TIMES, Run, Tools, usual_arguments

_SAMPLE = 200  # runs
_TRIED = 4  # of the paths that most often lead to an argument
_PLACES = 50  # at which one value is looked for in one result


def infer(tools: Tools, runs: list[Run], offers: Mapping[str, Offer] | None) -> Plan:
    return _Inference(tools, runs[-_SAMPLE:], offers).plan


class _Inference:
    def __init__(self, tools: Tools, runs: list[Run], offers: Mapping[str, Offer] | None) -> None:
        self.plan = plan = Plan(usual_arguments(offers, tools))
        self._runs = runs
        self._offers = None if offers is None else {offer.alias: offer for offer in offers.values()}
        self._taken = {*tools}  # names that a parameter cannot have
        self._inputs: list[dict[str, Any]] = [{} for _ in runs]
        self._places: list[list[dict[bytes, list[Path]]]] = []  # by step and run, where each value is in the result
        for at, tool in enumerate(tools):
            plan.steps.append(step := max(self._options(at, tool), key=lambda step: self._support(step, at)))
            self._taken |= {each.name for each in step.arguments.values() if isinstance(each, Given)}
            self._taken |= {step.listed} if step.listed else set()
            for run, inputs in zip(runs, self._inputs, strict=True):
                with suppress(Differs):
                    plan.follow(step, at, run, inputs)
            self._places += [[_places_in(plan.result(run, at)) for run in runs]] if at + 1 < len(tools) else []
        for at, step in enumerate(plan.steps[:-1]):
            step.returned = any(plan.is_quoted(run, at) for run in runs)

    def _support(self, step: Step, at: int) -> tuple[bool, int, int]:
        """Whether it ever makes exactly a run's calls, in how many runs it explains them, and in how many it does."""
        explained = followed = 0
        for run, inputs in zip(self._runs, self._inputs, strict=True):
            with suppress(Differs):
                with suppress(Fewer):
                    self.plan.follow(step, at, run, dict(inputs))
                    followed += 1
                explained += 1
        return followed > 0, explained, followed

    def _options(self, at: int, tool: str) -> Iterator[Step]:
        """The simplest first, which wins a tie."""
        keys = self._keys(at, tool)
        fixed = {key: self._source(at, tool, key) for key in keys}
        yield Step(tool, {**fixed})
        loops = [run.steps[at] for run in self._runs if len(run.steps[at]) > 1]
        varying = [key for key in keys if self._varies(key, loops)]
        if not varying:
            return
        listed = self._name(f"{varying[0]}s" if len(varying) == 1 else f"{tool}_calls", tool)
        if listed in keys:
            listed += "_"
        most = max(map(len, loops))
        for over, items in self._lists(at, varying):
            yield (whole := Step(tool, fixed | items, over))
            followed = self._support(whole, at)[-1]
            others = [replace(whole, first=most), *([replace(whole, listed=listed)] if followed else [])]
            yield from (other for other in others if self._support(other, at)[-1] >= followed + TIMES)
        yield Step(tool, fixed | {key: Item((key,)) for key in varying}, listed=listed)

    def _varies(self, key: str, loops: list[list[Recorded]]) -> bool:
        """Whether an argument changes from call to call in a third of the loops, or more."""
        changing = [calls for calls in loops if len({canonical(self.plan.argument(call, key)) for call in calls}) > 1]
        return bool(changing) and len(changing) * TIMES >= len(loops)

    def _keys(self, at: int, tool: str) -> list[str]:
        """The arguments that most calls pass, and any with a default that some call does not leave at it."""
        calls = [call for run in self._runs for call in run.steps[at]]
        usual = self.plan.usual.get(tool, {})
        counts = Counter(key for call in calls for key in call.args if call.args[key] != usual.get(key, MISSING))
        keys = [key for key, count in counts.items() if key in usual or 2 * count > len(calls)]
        return [key for key in keys if self._offers is None or key in self._offers[tool].parameters]

    def _source(self, at: int, tool: str, key: str) -> Given | Taken:
        values = [self.plan.argument(run.steps[at][0], key) for run in self._runs]
        earlier = Counter(
            Given(name)
            for value, inputs in zip(values, self._inputs, strict=True)
            for name in inputs
            if canonical(inputs[name]) == canonical(value)
        )
        places = [{*self._where(index, value)} for index, value in enumerate(values)]
        found = self._shareable([*zip(self._runs, places, strict=True)])
        name = self._name(key, tool)
        is_constant = len({canonical(value) for value in values}) == 1
        known = sum(run.conversation.knew(value, run.start) for run, value in zip(self._runs, values, strict=True))
        own = {Given(name): len(values) if at == 0 or is_constant else known}
        support: list[tuple[Given | Taken, int]] = [*earlier.items(), *found.most_common(1), *own.items()]
        best, _ = max(support, key=lambda each: each[1])
        if best in own and is_constant and known < len(values):
            self.plan.constants[name] = values[0]
            self.plan.defaults |= {name} if any(run.conversation.scope is None for run in self._runs) else set()
        return best

    def _where(self, index: int, value: Any) -> Iterator[Taken]:
        for step, places in enumerate(self._places):
            yield from (Taken(step, path) for path in places[index].get(canonical(value), ()))

    def _lists(self, at: int, keys: list[str]) -> Iterator[tuple[Taken, dict[str, Item]]]:
        """Lists in earlier results whose items hold each of these arguments."""
        parts = defaultdict[Taken, dict[str, Item]](dict)
        for key in keys:
            found = [(run, {*self._lists_with(index, at, key)}) for index, run in enumerate(self._runs)]
            for (step, path), _ in self._shareable(found).most_common(_TRIED):
                cut = max(index for index, part in enumerate(path, 1) if part in (EACH, VALUES))
                parts[Taken(step, path[:cut])].setdefault(key, Item(path[cut:]))
        return ((over, items) for over, items in parts.items() if len(items) == len(keys))

    def _lists_with(self, index: int, at: int, key: str) -> Iterator[Taken]:
        """The paths to an argument, with each index in them made a loop. In a path with none, any one key may be."""
        for call in self._runs[index].steps[at]:
            for step, path in self._where(index, self.plan.argument(call, key)):
                if any(isinstance(part, int) for part in path):
                    yield Taken(step, tuple(EACH if isinstance(part, int) else part for part in path))
                else:
                    yield from (Taken(step, (*path[:cut], VALUES, *path[cut + 1 :])) for cut in range(len(path)))

    def _shareable(self, found: list[tuple[Run, set[Taken]]]) -> Counter[Taken]:
        """How many runs have each path. A key may be one scope's data, unless a type declares it or others have it."""
        counts = Counter[Taken]()
        scopes = defaultdict[Taken, set[str | None]](set)
        for run, places in found:
            for place in sorted(places, key=lambda place: (len(place.path), repr(place))):
                counts[place] += 1
                scopes[place].add(run.conversation.scope)
        return Counter(
            {p: n for p, n in counts.items() if None in scopes[p] or len(scopes[p]) > 1 or self._is_declared(p)}
        )

    def _is_declared(self, place: Taken) -> bool:
        offer = (self._offers or {}).get(self.plan.steps[place.step].tool)
        return {part for part in place.path if isinstance(part, str)} <= {
            *fields_of(offer and offer.tool.output_schema)
        }

    def _name(self, wanted: str, tool: str) -> str:
        name = wanted if wanted not in self._taken else f"{tool}_{wanted}"
        while name in self._taken:
            name += "_"
        return name


def _places_in(result: Any) -> dict[bytes, list[Path]]:
    places = defaultdict[bytes, list[Path]](list)

    def walk(value: Any, path: Path) -> None:
        found = places[canonical(value)]
        if len(found) < _PLACES:
            found.append(path)
        for part, inner in (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        ):
            walk(inner, (*path, part))

    walk(result, ())
    return dict(places)
