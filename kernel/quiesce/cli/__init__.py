"""The command line. A plugin adds a function or a `typer.Typer` in the entry-point group `quiesce.commands`."""

from ._app import main
from ._command import ConfigOption, JsonOption, harmless, open_kernel, show, show_table, synchronous
from ._input import read_json, read_lines
from ._screen import Screen
from ._turns import ContextOption, follow_turn

__all__ = [
    "ConfigOption",
    "ContextOption",
    "JsonOption",
    "Screen",
    "follow_turn",
    "harmless",
    "main",
    "open_kernel",
    "read_json",
    "read_lines",
    "show",
    "show_table",
    "synchronous",
]
