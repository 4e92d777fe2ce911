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
from . import _init, _inspect, _kit, _operate, _serve, _turns, cluster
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
    cluster.workers,
    cluster.export,
    _kit.check,
    _kit.simulate,
]
_GROUPS: dict[str, tuple[str, dict[str, Callable[..., None]]]] = {
    "plugins": (
        "Show the plugins, or change those of running workers.",
        {"load": cluster.plugins_load, "reload": cluster.plugins_reload, "unload": cluster.plugins_unload},
    ),
    "new": ("Write something new.", {"plugin": _kit.new_plugin}),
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
    app.command("import")(cluster.import_)
    groups = {name: _group(help) for name, (help, _) in _GROUPS.items()}
    for name, group in groups.items():
        app.add_typer(group, name=name)
        for verb, function in _GROUPS[name][1].items():
            group.command(verb)(function)
    groups["plugins"].callback(invoke_without_command=True)(_inspect.plugins)
    _add_plugin_commands(app, groups, arguments)
    return app


def _add_plugin_commands(app: typer.Typer, groups: dict[str, typer.Typer], arguments: list[str]) -> None:
    """Import only the plugin command that is named, or all of them for the help. "GROUP.VERB" adds to a group."""
    for name, point in entry_points("quiesce.commands").items():
        first, _, verb = name.partition(".")
        if first not in arguments and arguments[:1] not in ([], ["--help"]):
            continue
        try:
            command = point.load()
            if isinstance(command, typer.Typer):
                app.add_typer(groups.setdefault(name, command), name=name)
            else:
                (groups[first] if verb else app).command(verb or name)(command)
        except Exception as error:
            logging.getLogger("quiesce").warning('the command "%s" failed to load: %s', name, locate(error))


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
