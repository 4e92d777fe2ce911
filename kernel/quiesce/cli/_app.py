"""The typer app, and how errors leave it."""

import logging
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from .. import PluginError, QuiesceError
from .._errors import leaves, locate, plugin_frames
from .._source import entry_points
from . import _init, _inspect, _operate, _serve, _turns
from ._command import ConfigOption, given_first, harmless

_COMMANDS: list[Callable[..., None]] = [
    _init.init,
    _turns.run,
    _turns.call,
    _operate.emit,
    _serve.serve,
    _operate.cancel,
    _inspect.log,
    _inspect.mounts,
]
_GROUPS: dict[str, tuple[str, dict[str, Callable[..., None]]]] = {
    "plugins": ("Show the plugins and their states.", {}),
    "state": ("Read committed values.", {"get": _inspect.state_get, "list": _inspect.state_list}),
    "dead": (
        "List, retry or discard dead letters.",
        {"list": _inspect.dead_list, "retry": _operate.dead_retry, "discard": _operate.dead_discard},
    ),
    "triggers": (
        "List or forget the triggers that the ledger routes by.",
        {"list": _inspect.triggers_list, "forget": _operate.triggers_forget},
    ),
}


def _group(help: str) -> typer.Typer:
    return typer.Typer(help=help, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("quiesce"))
        raise typer.Exit


def _options(
    config: ConfigOption = None,
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    given_first["config"] = config


def _build(arguments: list[str]) -> typer.Typer:
    app = _group("An event-driven plugin microkernel for LLM agents.")
    app.callback(no_args_is_help=True)(_options)
    for command in _COMMANDS:
        app.command()(command)
    for name, (help, commands) in _GROUPS.items():
        app.add_typer(group := _group(help), name=name)
        for verb, function in commands.items():
            group.command(verb)(function)
        if name == "plugins":
            group.callback(invoke_without_command=True)(_inspect.plugins)
    _add_plugin_commands(app, arguments)
    return app


def _add_plugin_commands(app: typer.Typer, arguments: list[str]) -> None:
    """Import only the plugin command that is named, or all of them for the help."""
    for name, point in entry_points("quiesce.commands").items():
        if name in arguments or arguments[:1] in ([], ["--help"]):
            try:
                command = point.load()
            except Exception as error:
                logging.getLogger("quiesce").warning('the command "%s" failed to load: %s', name, locate(error))
            else:
                app.add_typer(command, name=name) if isinstance(command, typer.Typer) else app.command(name)(command)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


def main() -> None:
    """A user's mistake exits 2 with no traceback, and a failed turn exits 1."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger("quiesce").addHandler(handler)
    try:
        _build(sys.argv[1:])(prog_name="quiesce")
    except QuiesceError as error:
        cause = error.__cause__ if isinstance(error, PluginError) else None
        if cause and not isinstance(next(leaves(cause)), QuiesceError):
            sys.stderr.writelines(traceback.format_list(plugin_frames(cause)))
        print(harmless(str(error)), file=sys.stderr)
        sys.exit(2)
