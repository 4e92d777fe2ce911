"""Dead letters, grouped by what went wrong."""

import re
from collections.abc import Iterable

from quiesce.admin import DeadLetter

_PLACE = re.compile(r"[^\s:]+\.py:\d+: ")
_VARYING = re.compile(r"'[^'\s][^']*'|[\w-]*\d[\w.-]*")  # a quoted value, or a word with a digit. Names are in "".


def cause_of(letter: DeadLetter) -> str:
    """The first line of its error, less what differs from one event to the next."""
    line = letter.error.partition("\n")[0][:300]
    place = found[0] if (found := _PLACE.match(line)) else ""
    return place + _VARYING.sub("…", line.removeprefix(place))


def by_cause(letters: Iterable[DeadLetter]) -> dict[tuple[str, str], list[DeadLetter]]:
    """By handler and cause, the largest group first."""
    groups: dict[tuple[str, str], list[DeadLetter]] = {}
    for letter in letters:
        groups.setdefault((letter.handler, cause_of(letter)), []).append(letter)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def summary(handler: str, cause: str, letters: list[DeadLetter]) -> dict[str, object]:
    """`error` is the errors' own first line if they share it."""
    lines = {letter.error.partition("\n")[0][:300] for letter in letters}
    error = lines.pop() if len(lines) == 1 else cause
    time = max(letter.time for letter in letters)
    return {"handler": handler, "cause": cause, "error": error, "count": len(letters), "time": time}
