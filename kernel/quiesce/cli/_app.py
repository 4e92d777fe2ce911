"""The typer app, and how errors leave it."""

import atexit
import gc
import io
import logging
import pkgutil
import sys
import traceback
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import typer

from .. import PluginError, QuiesceError
from .._values._errors import leaves, locate, plugin_frames
from .._values._installed import entry_points
from ._command import ConfigOption, given_first, harmless

# Named as in the entry-point group, and like those imported only when they are needed.
_COMMANDS = {
    "emit": "_operate:emit",
    "serve": "_serve:serve",
    "cancel": "_operate:cancel",
    "mounts": "_inspect:mounts",
    "workers": "_admin:workers",
    "export": "_admin:export",
    "import": "_admin:import_",
    "backup": "_backup:backup",
    "restore": "_backup:restore",
    "held.list": "_backup:held_list",
    "held.release": "_backup:held_release",
    "held.cancel": "_backup:held_cancel",
    "encryption.new-key": "_encryption:new_key",
    "encryption.status": "_encryption:status",
    "encryption.rotate": "_encryption:rotate",
    "encryption.convert": "_encryption:convert",
    "plugins.": "_inspect:plugins",
    "plugins.forget": "_admin:plugins_forget",
    "plugins.load": "_admin:plugins_load",
    "plugins.reload": "_admin:plugins_reload",
    "plugins.unload": "_admin:plugins_unload",
    "state.get": "_inspect:state_get",
    "state.list": "_inspect:state_list",
    "state.set": "_operate:state_set",
    "state.delete": "_operate:state_delete",
    "dead.list": "_dead:list_",
    "dead.retry": "_dead:retry",
    "dead.discard": "_dead:discard",
    "deploy.check": "_deploy:check",
    "triggers.forget": "_admin:triggers_forget",
}
_GROUPS = {
    "plugins": "Show the plugins, or change those of running workers.",
    "held": "Release or cancel the turns that a restore has held.",
    "encryption": "Make and rotate keys, and encrypt a ledger.",
    "new": "Write something new.",
    "state": "Read, set or delete committed values.",
    "deploy": "Check new code against the turns that have not ended.",
    "dead": "List, retry or discard dead letters.",
    "triggers": "List or forget the triggers that the ledger routes by.",
}
_YOUNG_OBJECTS = 20_000  # Python's 700 has a busy worker spend a seventh of its time finding no garbage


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
    """Only the command that is named, or else all of them, for the help or a suggestion. "GROUP.VERB" joins a group."""
    targets = {name: f"{__package__}.{target}" for name, target in _COMMANDS.items()}
    targets |= {name: f"{point.module}:{point.attr}" for name, point in entry_points("quiesce.commands").items()}
    named = {name: target for name, target in targets.items() if name.partition(".")[0] in arguments[:1]}
    app = _group("Run turns, serve events, and look into the ledger.")
    groups: dict[str, typer.Typer] = {}
    app.callback(no_args_is_help=True)(_options)
    for name, target in sorted((named or targets).items()):
        first, dot, verb = name.partition(".")
        if dot and first not in groups:
            app.add_typer(groups.setdefault(first, _group(_GROUPS.get(first, ""))), name=first)
        if dot and arguments == ["--help"]:  # which lists no verbs
            continue
        try:
            command = pkgutil.resolve_name(target)
            if isinstance(command, typer.Typer):
                app.add_typer(groups.setdefault(name, command), name=name)
            elif dot and not verb:  # what the group does by itself
                groups[first].callback(invoke_without_command=True)(command)
            elif dot:
                groups[first].command(verb)(command)
            else:
                app.command(name)(command)
        except Exception as error:
            logging.getLogger("quiesce").warning('the command "%s" failed to load: %s', name, locate(error))
    return app


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


def _flush_open_files() -> None:
    """A plugin's globals end as garbage, and the collector may close a file before the buffer in front of it."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()


def main() -> None:
    """A user's mistake exits 2 with no traceback, and a failed turn exits 1."""
    gc.freeze()  # what is imported by now lasts. A plugin's objects must not be frozen, or its files are never closed.
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(_flush_open_files)
    if isinstance(sys.stdout, io.TextIOWrapper):  # as input is, whatever the locale, and as JSON must be
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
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
