"""When a value fits what a case expects, and which call answers which expectation."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

_PATTERN = "$matches"
_SHOWN = 200


def brief(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def patterns(expected: Any) -> Iterator[Any]:
    if isinstance(expected, dict) and expected.keys() == {_PATTERN}:
        yield expected[_PATTERN]
    elif isinstance(expected, dict | list):
        for inner in expected.values() if isinstance(expected, dict) else expected:
            yield from patterns(inner)


def difference(expected: Any, found: Any, where: str) -> str | None:
    """The first place at which a value does not fit. An object may have more keys, and one that it lacks is null."""
    if isinstance(expected, dict) and expected.keys() == {_PATTERN}:
        text = found if isinstance(found, str) else msgspec.json.encode(found).decode()
        if found is not None and re.search(expected[_PATTERN], text):
            return None
        return f"{where} is {brief(found)}, which does not match {expected[_PATTERN]}"
    if isinstance(expected, dict) and isinstance(found, dict):
        inside = [(value, found.get(key), f"{where}.{key}".lstrip(".")) for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        inside = [(value, found[at], f"{where}[{at}]") for at, value in enumerate(expected)]
    elif expected == found and isinstance(expected, bool) == isinstance(found, bool):
        return None
    else:
        return f"{where} is {brief(found)}, not {brief(expected)}"
    return next(filter(None, (difference(*each) for each in inside)), None)


def pair(options: Sequence[Sequence[int]]) -> dict[int, int]:
    """Give as many expectations as possible a call of their own. `options` lists the calls that fit each one."""
    owners: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        for call in sorted(options[wanted], key=owners.__contains__):
            if call not in tried:
                tried.add(call)
                if call not in owners or place(owners[call], tried):
                    owners[call] = wanted
                    return True
        return False

    for wanted in range(len(options)):
        place(wanted, set())
    return {wanted: call for call, wanted in owners.items()}


def in_order(options: Sequence[Sequence[int]]) -> bool:
    last = -1
    for calls in options:
        later = [call for call in calls if call > last]
        if not later:
            return False
        last = later[0]
    return True
