"""A rule says which read may follow which call, and where its arguments are.

It holds names, and no value but one that the agent's own instructions or tools spell out.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any, Literal

import msgspec

from ._calls import Call

ANY_EFFECT = "*"  # in place of a tool's name
EVERY = None  # in a path: each item of a list, or each value under a key that is itself data
Path = tuple[str | None, ...]
_FIELD = re.compile(r"[^\W\d]{1,40}([ -][^\W\d]{1,20})?\d?")  # any other key, such as an id, is taken for data
_DEEPEST = 6
_WIDEST = 24  # items of one list, beyond which nobody reads them all
_EXPLANATIONS = 3  # of one argument
_RULES_A_CALL = 6


class Source(msgspec.Struct, frozen=True, array_like=True):
    """Where an argument is found: in the latest call to `tool` that has the path."""

    argument: str
    tool: str
    side: Literal["result", "number", "arguments"]
    path: Path

    def __str__(self) -> str:
        path = "".join("[*]" if part is EVERY else f".{part}" for part in self.path)
        return f"{self.argument}={self.tool}.{self.side}{path}"

    def values_in(self, call: Call) -> dict[tuple[Any, ...], Any]:
        """By their positions in the lists on the way."""
        if call.name != self.tool or call.has_failed:
            return {}
        found: dict[tuple[Any, ...], Any] = {(): getattr(call, self.side)}
        for part in self.path:
            found = {
                (*position, key) if part is EVERY else position: inner
                for position, value in found.items()
                for kind, key, inner in _inside(value)
                if kind == part
            }
        return {position: value for position, value in found.items() if _can_be_traced(value)}


class Constant(msgspec.Struct, frozen=True, array_like=True):
    argument: str
    value: str | int | bool | None

    def __str__(self) -> str:
        return f"{self.argument}={self.value!r}"


class Rule(msgspec.Struct, frozen=True, array_like=True):
    after: str
    read: str
    sources: tuple[Source, ...] = ()
    constants: tuple[Constant, ...] = ()

    def __str__(self) -> str:
        after = "any effect" if self.after == ANY_EFFECT else self.after
        arguments = ", ".join(map(str, [*self.sources, *self.constants]))
        return f"after {after}: {self.read}({arguments})"

    def arguments_after(self, call: Call, earlier: Sequence[Call]) -> list[dict[str, Any]]:
        """Of each read that it calls for. Values from the same list stay together."""
        columns = []
        for source in self.sources:
            places = [call] if source.tool == self.after else reversed(earlier)
            column = next(filter(None, map(source.values_in, places)), None)
            if column is None:
                return []
            columns.append(column)
        found = []
        for position in max(columns, key=lambda column: len(next(iter(column))), default=[()]):
            values = [column.get(position[: len(next(iter(column)))]) for column in columns]
            if None not in values:
                taken = {source.argument: value for source, value in zip(self.sources, values, strict=True)}
                found.append(taken | {each.argument: each.value for each in self.constants})
        return found


def _inside(value: Any) -> Iterator[tuple[str | None, Any, Any]]:
    """Each part of a value: how a path names it, its key or index, and itself."""
    if isinstance(value, dict):
        for key, inner in islice(value.items(), 8 * _WIDEST):
            yield (key if _FIELD.fullmatch(key) else EVERY), key, inner
    elif isinstance(value, list) and len(value) <= _WIDEST:
        for index, inner in enumerate(value):
            yield EVERY, index, inner


def _can_be_traced(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and 0 < len(value) <= 200)


def _paths_to(wanted: Any, value: Any, path: Path = ()) -> Iterator[Path]:
    if type(value) is type(wanted) and value == wanted:
        yield path
    elif len(path) < _DEEPEST:
        for kind, _, inner in _inside(value):
            yield from _paths_to(wanted, inner, (*path, kind))


def _sources_of(argument: str, value: Any, earlier: Sequence[Call]) -> dict[Source, int]:
    """Each with the index of its call. The earliest come first, since a rule that fires sooner saves more."""
    found: dict[Source, int] = {}
    for at, call in enumerate(earlier if _can_be_traced(value) else ()):
        if call.has_failed:
            continue
        in_result = [Source(argument, call.name, "result", path) for path in _paths_to(value, call.result)]
        in_result += [Source(argument, call.name, "number", path) for path in _paths_to(value, call.number)]
        given = [Source(argument, call.name, "arguments", path) for path in _paths_to(value, call.arguments)]
        for source in given or in_result:  # a result that repeats its call's argument tells nothing new
            if source in found or len(found) < _EXPLANATIONS:
                found[source] = at
    return found


def _is_public(value: Any, public: str) -> bool:
    if value is None or isinstance(value, bool):
        return True
    return _can_be_traced(value) and re.search(rf"(?<!\w){re.escape(str(value))}(?!\w)", public) is not None


def rules_that_explain(read: Call, earlier: Sequence[Call], public: str) -> list[Rule]:
    """Those that would have made this read, with no effect between then and now. `public` is text that is nobody's."""
    if not earlier:
        return []
    effect = max((at for at, call in enumerate(earlier) if not call.is_read), default=-1)
    options: list[list[tuple[Source | Constant, int]]] = []
    for name, value in sorted(read.arguments.items()):
        options.append([*_sources_of(name, value, earlier).items()])
        if _is_public(value, public):
            options[-1].insert(0, (Constant(name, value), -1))
    rules = []
    for chosen in islice(product(*options), _RULES_A_CALL):
        sources = tuple(each for each, _ in chosen if isinstance(each, Source))
        constants = tuple(each for each, _ in chosen if isinstance(each, Constant))
        latest = max((at for _, at in chosen), default=-1)
        if latest > effect:
            afters = [earlier[latest].name]
        elif effect >= 0:
            afters = [earlier[effect].name, ANY_EFFECT]
        else:
            afters = [earlier[0].name]
        if not sources:
            afters.append(earlier[-1].name)
        rules += [Rule(after, read.name, sources, constants) for after in afters]
    return [*dict.fromkeys(rules)]
