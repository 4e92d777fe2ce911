"""A routine as data: where each argument comes from. Following a plan through a run says whether it is that run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple

import msgspec

from .._folder import Recorded
from .._replay import Differs, leaves
from ._runs import Run, Tools

EACH = None  # in a path, every item of a list
VALUES = ...  # and every value of an object
MISSING: Any = msgspec.UNSET
Path = tuple[str | int | EllipsisType | None, ...]


class Fewer(Differs):
    """The plan explains each call of a loop, but the model left some of the items out."""


class Given(NamedTuple):
    """A parameter of the program."""

    name: str


class Taken(NamedTuple):
    """A part of an earlier step's result."""

    step: int
    path: Path


@dataclass(frozen=True)
class Item:
    """A part of the item that a loop is at."""

    path: Path


Source = Given | Taken | Item


@dataclass
class Step:
    """One call, or one for each item: of what `over` leads to, or of the parameter `listed` if that is passed."""

    tool: str
    arguments: dict[str, Source]
    over: Taken | None = None
    listed: str | None = None
    first: int | None = None  # how many of the items of `over`, if not all
    returned: bool = True

    @property
    def is_loop(self) -> bool:
        return bool(self.over or self.listed)

    @property
    def varying(self) -> dict[str, Item]:
        return {key: source for key, source in self.arguments.items() if isinstance(source, Item)}


@dataclass
class Plan:
    usual: dict[str, dict[str, Any]]  # the defaults of each tool's arguments
    steps: list[Step] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)  # parameters that never varied, and that nobody spoke of
    defaults: set[str] = field(default_factory=set)  # those of them that are no scope's data, so the code may hold them

    @property
    def tools(self) -> Tools:
        return tuple(step.tool for step in self.steps)

    def argument(self, call: Recorded, key: str) -> Any:
        return call.args.get(key, self.usual.get(call.tool, {}).get(key, MISSING))

    def result(self, run: Run, at: int) -> Any:
        return [call.result for call in run.steps[at]] if self.steps[at].is_loop else run.steps[at][0].result

    def items(self, step: Step, run: Run) -> list[Any]:
        return [*reach(self.result(run, step.over.step), step.over.path)][: step.first] if step.over else []

    def looped(self, step: Step) -> str:
        """What a loop goes over, in words."""
        if not step.over:
            return str(step.listed)
        return (f"the first {step.first} of " if step.first else "") + self.describe(step.over)

    def describe(self, taken: Taken) -> str:
        parts = (
            "[]" if part in (EACH, VALUES) else f"[{part}]" if isinstance(part, int) else f".{part}"
            for part in taken.path
        )
        return self.steps[taken.step].tool + "".join(parts).removesuffix("[]")

    def inputs(self, run: Run) -> dict[str, Any]:
        """What the model would pass for the program to make the run's calls. Raises `Differs` if nothing would do."""
        inputs: dict[str, Any] = {}
        for at, step in enumerate(self.steps):
            self.follow(step, at, run, inputs)
        return inputs

    def follow(self, step: Step, at: int, run: Run, inputs: dict[str, Any]) -> None:
        calls = run.steps[at]
        if len(calls) > 1 and not step.is_loop:
            raise Differs(f"the model called {step.tool} more than once")
        for call in calls:
            passed = {key for key in call.args if call.args[key] != self.usual.get(call.tool, {}).get(key, MISSING)}
            if passed - step.arguments.keys() or MISSING in [self.argument(call, key) for key in step.arguments]:
                raise Differs(f"the model passed {step.tool} other arguments")
        for key, source in step.arguments.items():
            if not isinstance(source, Item):
                self._follow_argument(step, key, source, at, run, inputs)
        if step.is_loop:
            self._follow_loop(step, calls, run, inputs)

    def _follow_argument(
        self, step: Step, key: str, source: Given | Taken, at: int, run: Run, inputs: dict[str, Any]
    ) -> None:
        values = [self.argument(call, key) for call in run.steps[at]]
        if isinstance(source, Taken):
            expected = next(reach(self.result(run, source.step), source.path), MISSING)
        elif source.name in inputs:
            expected = inputs[source.name]
        elif (
            at == 0
            or self.constants.get(source.name, MISSING) == values[0]
            or run.conversation.knew(values[0], run.start)
        ):
            expected = inputs[source.name] = values[0]
        else:
            raise Differs(f"the model worked out {step.tool}.{key} from what it had read")
        if any(canonical(value) != canonical(expected) for value in values):
            raise Differs(f"the model chose another {step.tool}.{key}")

    def _follow_loop(self, step: Step, calls: list[Recorded], run: Run, inputs: dict[str, Any]) -> None:
        made = [{key: self.argument(call, key) for key in step.varying} for call in calls]
        problem = Differs(f"the model worked out what to pass {step.tool} next from what it had read")
        if step.over:
            items = self.items(step, run)
            planned = [
                {key: next(reach(item, each.path), MISSING) for key, each in step.varying.items()} for item in items
            ]
            wanted, found = (
                [[canonical(value) for value in each.values()] for each in side] for side in (planned, made)
            )
            if sorted(wanted) == sorted(found):
                return
            if found == wanted[: len(found)]:
                problem = Fewer(f"the model stopped before the end of {self.looped(step)}")
            elif all(each in wanted for each in found):
                problem = Fewer(f"the model picked among {self.looped(step)}")
            else:
                problem = Differs(f"the model passed {step.tool} something that is not in {self.looped(step)}")
        listed = made if len(step.varying) > 1 else [value for each in made for value in each.values()]
        later = [each for each, call in zip(made, calls, strict=True) if call.step > run.start]
        if not step.listed or not run.conversation.knew(later, run.start):
            raise problem
        if later and run.conversation.broke_off(listed, run.start):
            raise Fewer("the model stopped before the end of a list that it had read earlier")
        inputs[step.listed] = listed

    def is_quoted(self, run: Run, at: int) -> bool:
        """Whether the model went on to use something that only this step's result had told it."""
        told = {canonical(leaf) for leaf in leaves([call.result for call in run.steps[-1]])}
        own = {canonical(leaf): leaf for leaf in leaves([call.result for call in run.steps[at]])}
        news = (leaf for key, leaf in own.items() if key not in told)
        return any(
            run.conversation.quotes(leaf, run.end) and not run.conversation.knew(leaf, run.start) for leaf in news
        )


def reach(value: Any, path: Path) -> Iterator[Any]:
    """All that a path leads to."""
    if not path:
        yield value
    elif path[0] is EACH:
        yield from (found for item in (value if isinstance(value, list) else ()) for found in reach(item, path[1:]))
    elif path[0] is VALUES:
        yield from reach([*value.values()], (EACH, *path[1:])) if isinstance(value, dict) else ()
    elif isinstance(path[0], int):
        yield from reach(value[path[0]], path[1:]) if isinstance(value, list) and path[0] < len(value) else ()
    elif isinstance(value, dict) and path[0] in value:
        yield from reach(value[path[0]], path[1:])


def canonical(value: Any) -> bytes:
    if value is MISSING:
        return b""
    return msgspec.json.encode(int(value) if isinstance(value, float) and value.is_integer() else value, order="sorted")
