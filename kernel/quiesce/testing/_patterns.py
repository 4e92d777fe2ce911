"""A short text that a regular expression matches."""

import re
import string
from random import Random
from re import _parser  # nothing public takes a pattern apart
from typing import Any

_CANDIDATES = "ab12" + string.printable
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s", "NOT_DIGIT": r"\D", "NOT_WORD": r"\W", "NOT_SPACE": r"\S"}


def text_matching(pattern: str, chance: Random, shortest: int = 0) -> str | None:
    """None if it finds none, as with a lookahead or with another dialect's syntax."""
    try:
        parsed = _parser.parse(pattern)
    except re.error:
        return None
    for repeats in range(1, shortest + 2):
        text = _text(parsed, chance, repeats)
        if len(text) >= shortest and re.search(pattern, text):
            return text
    return None


def _text(parts: Any, chance: Random, repeats: int) -> str:
    return "".join(_part(str(kind), value, chance, repeats) for kind, value in parts)


def _part(kind: str, value: Any, chance: Random, repeats: int) -> str:
    if kind == "LITERAL":
        return chr(value)
    if kind == "SUBPATTERN":
        return _text(value[-1], chance, repeats)
    if kind == "BRANCH":
        return _text(chance.choice(value[1]), chance, repeats)
    if kind.endswith("_REPEAT"):
        least, most, inner = value
        return _text(inner, chance, repeats) * min(max(least, repeats), most)
    if kind in ("ANY", "NOT_LITERAL"):
        return chance.choice([char for char in "ab" if ord(char) != value])
    if kind == "IN":
        return chance.choice(_members(value)[:2] or [""])
    return ""


def _members(items: list[tuple[Any, Any]]) -> list[str]:
    """Of a class such as `[^a-f\\d]`."""
    is_negated = str(items[0][0]) == "NEGATE"
    starts = [chr(value[0]) for kind, value in items if str(kind) == "RANGE"]
    return [char for char in [*_CANDIDATES, *starts] if any(_holds(item, char) for item in items) != is_negated]


def _holds(item: tuple[Any, Any], char: str) -> bool:
    kind, value = item
    if str(kind) == "RANGE":
        return bool(value[0] <= ord(char) <= value[1])
    if str(kind) == "CATEGORY":
        return re.fullmatch(_CATEGORIES[str(value).removeprefix("CATEGORY_")], char) is not None
    return str(kind) == "LITERAL" and ord(char) == value
