"""Reading what a command is given. Nothing is read past the limit, so an input that is too large is refused at once."""

import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from .. import InvalidInput
from .._values import _json
from .._values._text import decode_text

_LARGEST = 8 * _json.MAX_BYTES  # indents and escapes make a text longer than the value that it holds


def read_text(argument: str) -> str:
    """An argument, or standard input for "-", or a file's text for "@FILE"."""
    if argument != "-" and not argument.startswith("@"):
        return argument
    name = "standard input" if argument == "-" else argument[1:]
    try:
        with nullcontext(sys.stdin.buffer) if argument == "-" else Path(name).open("rb") as file:
            return _text(file.read(_LARGEST + 1), name)
    except OSError as error:
        raise InvalidInput(f"cannot read {name}: {error.strerror}") from None


def read_lines(*, errors: str = "strict") -> Iterator[str]:
    """The lines of standard input. One that is too long is `InvalidInput`. `errors` is as for `bytes.decode`."""
    for number, line in enumerate(iter(partial(sys.stdin.buffer.readline, _LARGEST + 1), b""), 1):
        yield _text(line, f"line {number} of standard input", errors)


def _text(data: bytes, name: str, errors: str = "strict") -> str:
    if len(data) > _LARGEST:
        raise InvalidInput(
            f"{name} is longer than {_LARGEST >> 20} MiB, and the limit on a value is {_json.MAX_BYTES >> 20} MiB"
        )
    try:
        return decode_text(data, errors)
    except UnicodeDecodeError:
        raise InvalidInput(f"{name} is not UTF-8 text") from None


def read_json(argument: str, what: str) -> Any:
    """JSON that is given as an argument, as "@FILE", or as "-" on standard input."""
    return parse_json(read_text(argument), what)


def parse_json(text: str, what: str) -> Any:
    try:
        value = _json.decode(text, what=what)
    except InvalidInput as error:
        raise InvalidInput(f"{error}.{_json_hint(text, str(error))}") from None
    _json.encode(value, what)
    return value


def _json_hint(text: str, error: str) -> str:
    if not text.strip():
        return " It is empty."
    if text[:1].isalpha():
        return """ Text needs quotes, as in '"hello"', and a file needs "@" before its name."""
    byte = re.search(r"\(byte (\d+)\)", error)
    if not byte:
        return ""
    data = text.encode(errors="replace")
    before, after = (part.decode(errors="ignore") for part in (data[: int(byte[1])], data[int(byte[1]) :]))
    line = before.count("\n") + 1
    return f" See {after[:20]!r}" + (f", on line {line}." if "\n" in text.strip() else ".")
