"""Files of JSON records that people write or export, and errors that name their lines."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from quiesce import InvalidInput
from quiesce.lowlevel import is_too_deep

from .text_files import read_text

__all__ = ["decode", "read_records", "refuse_lines"]

_LARGEST = 256 << 20
_LISTED = 10
_DEEPEST = 64


def refuse_lines(path: Path, problems: Mapping[int, str]) -> None:
    """Raise an error that names the first few bad lines of a file, if it has any."""
    lines = [f"{path}, line {number}: {problem}" for number, problem in sorted(problems.items())]
    if len(lines) > _LISTED:
        lines[_LISTED:] = [f"and {len(lines) - _LISTED} more lines"]
    if lines:
        raise InvalidInput("\n".join(lines))


def read_records(path: Path) -> tuple[list[tuple[int, Any]], dict[int, str]]:
    """The values of a file of JSON Lines, or its one value, each with its line; and what is wrong with the rest."""
    try:
        text = read_text(path, _LARGEST)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip("\ufeff\x1a \t\xa0")]
    if not lines:
        raise InvalidInput(f"{path} is empty")
    try:
        return [(lines[0][0], decode(text))], {}
    except InvalidInput as error:
        if lines[0][1].strip() in ("[", "{", "[{") and (byte := re.search(r"\(byte (\d+)\)|truncated", str(error))):
            number = text.encode()[: int(byte[1])].count(b"\n") + 1 if byte[1] else lines[-1][0]
            return [], {number: f"{error}. A file holds one JSON value, or one on each line"}
    records = []
    problems = {}
    for number, line in lines:
        try:
            records.append((number, decode(line.strip("\ufeff\xa0"))))
        except InvalidInput as error:
            problems[number] = str(error)
    return records, problems


def decode(text: str) -> Any:
    """JSON from outside, or `InvalidInput`."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"it is not valid JSON: {error}") from None
    if is_too_deep(value, _DEEPEST):
        raise InvalidInput(f"it is nested more than {_DEEPEST} deep")
    return value
