"""Dead letters, grouped by what went wrong."""

import re
from collections.abc import Iterable
from http import HTTPStatus

from quiesce.admin import DeadLetter

_PLACE = re.compile(r"[^\s:]+\.py:\d+: ")
_VARYING = re.compile(r"'[^'\s][^']*'|[\w-]*\d[\w.-]*")  # a quoted value, or a word with a digit. Names are in "".
_FAILURES = [status for status in HTTPStatus if status >= 400]
_CODES = "|".join(str(status.value) for status in _FAILURES)
_PHRASED = "|".join(rf"{status.value}\W{{1,3}}{re.escape(status.phrase)}" for status in _FAILURES)
_LEAD = r"(?:http(?:/[\d.]+)?|status|code|error|exception|answered|returned|responded|replied|got|gave|with)\W{1,3}"
# It says whether a retry can help, so it is no mere value.
_STATUS = re.compile(rf"(?:{_LEAD}|\b(?={_PHRASED}))({_CODES})\b(?![.,-]\d)", re.IGNORECASE)


def cause_of(letter: DeadLetter) -> str:
    """The first line of its error, less what differs from one event to the next."""
    line = letter.error.partition("\n")[0][:300]
    place = found[0] if (found := _PLACE.match(line)) else ""
    line = line.removeprefix(place)
    statuses = {found.start(1): found[1] for found in _STATUS.finditer(line)}

    def in_place_of(value: re.Match[str]) -> str:
        return " ".join(code for at, code in statuses.items() if value.start() <= at < value.end()) or "…"

    return place + _VARYING.sub(in_place_of, line)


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
