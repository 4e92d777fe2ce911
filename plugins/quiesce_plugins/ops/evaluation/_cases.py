"""The file of cases. docs/reference/evaluation.md describes each key."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from quiesce import InvalidInput, convert, suggest
from quiesce.shared.records import read_records, refuse_lines

from ._matching import patterns

_NAME = 60


class Wanted(msgspec.Struct, omit_defaults=True):
    """A call that has at least these arguments. With a `result` or an `error`, that is what it gets."""

    name: str
    arguments: dict[str, Any] = {}
    result: Any = UNSET
    error: str | None = None


class Checks(msgspec.Struct, kw_only=True):
    calls: list[str | Wanted] | None = None
    ordered: bool = False
    extra: Literal["any", "reads", "none"] | None = None
    forbidden: list[str | Wanted] = []
    text: str | None = None
    contains: str | list[str] = []
    omits: str | list[str] = []
    matches: str | None = None
    output: Any = UNSET
    state: dict[str, Any] = {}
    judge: str | None = None
    scorers: dict[str, Any] = {}

    @property
    def expected_calls(self) -> list[Wanted]:
        return _as_calls(self.calls or [])

    @property
    def forbidden_calls(self) -> list[Wanted]:
        return _as_calls(self.forbidden)


class Step(Checks, kw_only=True):
    input: Any


class Case(Checks, kw_only=True):
    name: str | int = ""
    input: Any = None
    turns: list[str | Step] = []
    agent: str | None = None
    scope: str | None = None
    context: dict[str, Any] | None = None
    given: dict[str, Any] = {}
    results: dict[str, Any] | list[Wanted] = {}
    approve: bool = True
    notes: Any = None

    @property
    def steps(self) -> list[Step]:
        return [Step(input=each) if isinstance(each, str) else each for each in self.turns] or [Step(input=self.input)]

    @property
    def stand_ins(self) -> list[Wanted]:
        """The calls whose results the case gives."""
        listed = self.results
        if isinstance(listed, dict):
            listed = [Wanted(name, result=result) for name, result in listed.items()]
        expected = [call for checks in (*self.steps, self) for call in checks.expected_calls]
        return [call for call in (*expected, *listed) if call.result is not UNSET or call.error is not None]


def _as_calls(listed: list[str | Wanted]) -> list[Wanted]:
    return [Wanted(each) if isinstance(each, str) else each for each in listed]


class CaseFile:
    """Making one reads and checks every line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[tuple[int, str, Case]] = []
        records, problems = read_records(path)
        for number, value in records:
            several = isinstance(value, list) and len(records) == 1 and not problems
            for item, record in enumerate(value if several else [value], 1):
                where = f"case {item}: " if several else ""
                try:
                    self._lines.append((number, where, _case(record)))
                except InvalidInput as error:
                    problems.setdefault(number, f"{where}{error}")
        refuse_lines(path, problems)
        self.cases = [case for _, _, case in self._lines]
        if not self.cases:
            raise InvalidInput(f"{path} holds no case")
        self._name_each()

    def check(self, problem_of: Callable[[Case], str | None]) -> None:
        found = {number: where + problem for number, where, case in self._lines if (problem := problem_of(case))}
        refuse_lines(self._path, found)

    def _name_each(self) -> None:
        """A name pairs a case with its earlier runs, so one that is made up must not depend on the case's line."""
        named: dict[str, Case] = {}

        def repeats(case: Case) -> str | None:
            taken = case.name != "" and named.setdefault(str(case.name), case) is not case
            return f'an earlier case is also named "{case.name}"' if taken else None

        self.check(repeats)
        uses = Counter(list(named))
        for case in self.cases:
            if case.name == "":
                first = case.steps[0].input
                start = " ".join((first if isinstance(first, str) else msgspec.json.encode(first).decode()).split())
                start = start if len(start) <= _NAME else f"{start[:_NAME]}..."
                uses[start] += 1
                case.name = start if uses[start] == 1 else f"{start} ({uses[start]})"
            case.name = str(case.name)


def _case(record: Any) -> Case:
    if not isinstance(record, dict):
        raise InvalidInput('a case is an object, such as {"input": "Hello", "calls": []}')
    _refuse_unknown(record, Case, "")
    case: Case = convert(record, Case)
    if (case.input is None) == (not case.turns):
        raise InvalidInput('a case needs either "input" or "turns"')
    for step in case.steps:
        if not isinstance(step.input, str | list | dict):
            raise InvalidInput('"input" must be text, a list of blocks or an object')
        if not (step.input.strip() if isinstance(step.input, str) else step.input):
            raise InvalidInput('"input" is empty')
    idle = [call for call in case.results if isinstance(call, Wanted) and call not in case.stand_ins]
    if idle:
        raise InvalidInput(f'"{idle[0].name}" in "results" needs a "result" or an "error"')
    for pattern in _patterns(case):
        try:
            re.compile(pattern)
        except (re.error, TypeError, RecursionError, OverflowError) as error:
            raise InvalidInput(f"{pattern!r} is not a regular expression: {error}") from None
    return case


def _patterns(case: Case) -> Iterator[Any]:
    for checks in (case, *case.steps):
        calls = [*checks.expected_calls, *checks.forbidden_calls, *case.stand_ins]
        yield from patterns([[call.arguments for call in calls], checks.output, checks.state])
        yield from [] if checks.matches is None else [checks.matches]


def _refuse_unknown(record: dict[str, Any], kind: Any, where: str) -> None:
    """A misspelt key would be a check that is never made."""
    for key, value in record.items():
        if key not in kind.__struct_fields__:
            hint = suggest(key, kind.__struct_fields__) or f" It takes: {', '.join(kind.__struct_fields__)}."
            raise InvalidInput(f'{where or "a case"} has no key "{key}".{hint}')
        inner = {"turns": Step, "calls": Wanted, "forbidden": Wanted, "results": Wanted}.get(key)
        for at, item in enumerate(value if inner and isinstance(value, list) else ()):
            if inner and isinstance(item, dict):
                _refuse_unknown(item, inner, f"{where}.{key}[{at}]".lstrip("."))
