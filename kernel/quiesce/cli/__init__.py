"""The command line. A plugin adds a function or a `typer.Typer` in the entry-point group `quiesce.commands`."""

from ._app import main
from ._command import ConfigOption, JsonOption, open_kernel, read_json, show, show_table, synchronous
from ._turns import follow_turn

__all__ = [
    "ConfigOption",
    "JsonOption",
    "follow_turn",
    "main",
    "open_kernel",
    "read_json",
    "show",
    "show_table",
    "synchronous",
]
