"""What every command is made of: the shared options, a kernel, and input and output."""

import asyncio
import functools
import re
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer

from .. import Config, Kernel
from .._core import Role
from .._values import _json
from ._forks import keep_signals_apart

P = ParamSpec("P")

ConfigOption = Annotated[Path | None, typer.Option("--config", help="The config file.", metavar="FILE")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
given_first: dict[str, Path | None] = {}  # options that came before the command's name


def synchronous(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Let typer run an async function."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        keep_signals_apart()
        asyncio.run(command(*args, **kwargs))

    return run


def open_kernel(config: Path | None, *, role: Role = "client", plugins: Iterable[Any] = ()) -> Kernel:
    """A kernel for the `--config` that was given, before the command's name or after it."""
    return Kernel(Config.load(config or given_first.get("config")), role=role, plugins=plugins)


def harmless(text: str) -> str:
    """Text with its control codes escaped. Text from outside must not drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


def compact(value: Any) -> str:
    """A value as one line of JSON."""
    return _json.dumps(value).decode()


def show(value: Any, *, as_json: bool = False) -> None:
    """Print text as it is, and anything else as JSON."""
    if as_json or not isinstance(value, str):
        print(compact(value))
    else:
        print(harmless(value) if sys.stdout.isatty() else value)


def show_table(rows: Sequence[dict[str, Any]], columns: Sequence[str], *, as_json: bool = False) -> None:
    """Print some columns of the rows, or with `as_json` all of them."""
    if as_json:
        show(rows, as_json=True)
        return
    if not rows:
        return
    lines = [[name.upper() for name in columns]]
    lines += [[_cell(row.get(name)) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, (list, tuple)):
        value = ", ".join(map(str, value))
    first_line, _, _ = str(value).partition("\n")
    return harmless(first_line)
