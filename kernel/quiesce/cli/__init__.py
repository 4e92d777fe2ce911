"""The command line. A plugin adds a function or a `typer.Typer` in the entry-point group `quiesce.commands`."""

from ._app import main
from ._command import ConfigOption, JsonOption, compact, harmless, open_kernel, show, show_table, synchronous
from ._input import read_json, read_lines, read_text
from ._options import ContextOption, ScopeOption, SessionOption

__all__ = [
    "ConfigOption", "ContextOption", "JsonOption", "ScopeOption", "SessionOption", "compact", "harmless", "main",
    "open_kernel", "read_json", "read_lines", "read_text", "show", "show_table", "synchronous",
]  # fmt: skip
