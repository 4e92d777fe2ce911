"""The project's own modules that plugins import. A reload takes those that have changed, or is refused.

A module is the project's if it lies outside the libraries' folders, or in the package of a plugin. Like `sys.modules`,
what is known of them is kept for the whole process.
"""

import ast
import importlib.util
import math
import os
import sys
import sysconfig
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .._values._errors import PluginError, is_quiesce_file
from . import _libraries
from ._source import Source, forget_bytecode

Version = tuple[int, int, int]  # of a file
_BUNDLED = "quiesce_plugins"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RESTART = "Restart the worker, or run the plugin under [isolated], where a reload is a new process."


class _Note(NamedTuple):
    version: Version | None  # as it was imported. None if that is not known.
    by_application: bool


class _Seen:
    def __init__(self) -> None:
        self.notes: WeakKeyDictionary[ModuleType, _Note] = WeakKeyDictionary()
        self.libraries: set[str] = set()
        self.plugin_packages: set[str] = set()
        self.at = 0


_seen = _Seen()


def _version_of(file: str) -> Version | None:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _own() -> dict[str, ModuleType]:
    found = {}
    for name in sys.modules.keys() - _seen.libraries:
        module = sys.modules.get(name)
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if module and file and not _is_library(name.partition(".")[0], file):
            found[name] = module
        elif file or name.partition(".")[0] in sys.stdlib_module_names:
            _seen.libraries.add(name)
    return found


def _is_library(package: str, file: str) -> bool:
    if package == _BUNDLED or is_quiesce_file(file):
        return True
    is_installed = file.startswith(_STANDARD_LIBRARY) or any(folder in file for folder in _libraries.FOLDERS)
    return is_installed and package not in _seen.plugin_packages


def is_third_party(source: Source) -> bool:
    return not source.loader and not source.module.startswith(f"{_BUNDLED}.")


def note_imports(sources: Iterable[Source], *, by_application: bool = False, just_now: bool = True) -> None:
    """Note the versions of the modules that are new since the last time."""
    for package in {source.module.partition(".")[0] for source in sources if source.module} - _seen.plugin_packages:
        _seen.plugin_packages.add(package)
        _seen.libraries -= {name for name in _seen.libraries if name.partition(".")[0] == package}
    for module in _own().values():
        if module not in _seen.notes:
            version = _version_of(str(module.__file__))
            # A function has imported it at some time since. It is taken for changed if it was written since.
            if version and not just_now and os.stat(str(module.__file__)).st_ctime_ns > _seen.at:
                version = None
            _seen.notes[module] = _Note(version, by_application)
    _seen.at = time.time_ns()
    _libraries.replaced_distributions()


@lru_cache(maxsize=4096)
def _imports_in(file: str, version: Version | None, package: str) -> set[str]:
    """Wherever they stand, in functions too. A name that is imported from a module may be a module itself."""
    names: set[str] = set()
    with suppress(OSError, SyntaxError, ValueError, ImportError):  # the import itself will say so
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names.update(f"{base}.{alias.name}" for alias in node.names)
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _imports_of(module: ModuleType) -> set[str]:
    file = str(module.__file__)
    return _imports_in(file, _version_of(file), module.__package__ or "")


def _modules_of(source: Source, own: dict[str, ModuleType]) -> set[str]:
    if source.given is not None:
        return {name for name, module in own.items() if module is source.given}
    if source.path:
        return {name for name, module in own.items() if f"{module.__file__}/".startswith(f"{source.path}/")}
    return {name for name in own if f"{name}.".startswith(f"{source.module}.")}


def _reached_from(source: Source, own: dict[str, ModuleType]) -> set[str]:
    """Its own modules, the project's that those import, and whatever any of them names."""
    reached = [*_modules_of(source, own)]
    if source.path and not reached:  # it is not imported yet
        files = source.path.rglob("*.py") if source.path.is_dir() else [source.path]
        reached = [*{name for file in files for name in _imports_in(str(file), _version_of(str(file)), "_")}]
    for name in reached:  # grows while it is read
        if name in own:
            reached += _imports_of(own[name]).difference(reached)
    return {*reached}


def files_imported_by(source: Source) -> list[Path]:
    own = _own() if is_third_party(source) and source.given is None else {}
    if not own:
        return []
    names = [*_reached_from(source, own)]
    files = []
    for name in names:  # grows while it is read
        if name in own:
            files.append(str(own[name].__file__))
        elif file := _file_not_yet_imported(name):
            # A function imports it. If it were listed only from then on, that would look like a change.
            files.append(file)
            package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
            names += _imports_in(file, _version_of(file), package).difference(names)
    return [Path(file) for file in files if not any(folder in file for folder in _libraries.FOLDERS)]


def _file_not_yet_imported(name: str) -> str | None:
    package = name.partition(".")[0]
    if package in _seen.libraries or package in sys.stdlib_module_names:
        return None
    for folder in sys.path:
        stem = os.path.join(os.path.abspath(folder), *name.split("."))
        for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(file):
                return None if _is_library(package, file) else file
    return None


class Renewal:
    """Takes outdated modules out of `sys.modules`, so that the plugins which use them import them anew."""

    def __init__(self) -> None:
        self._taken: dict[str, ModuleType] = {}

    def begin(self, load: Collection[Source], running: Collection[Source]) -> list[Source]:
        """Returns the plugins to load: those in `load` and the running ones that share a changed module with them."""
        staying = [source for source in running if source.name not in {each.name for each in load}]
        own = _own()
        changed = {name for name, module in own.items() if _has_changed(module)}
        if not changed and not _libraries.replaced_distributions():
            return [*load]
        reached = {source.name: _reached_from(source, own) for source in [*staying, *load]}
        wanted = set().union(*(reached[source.name] for source in load))
        # A plugin may have imported a module by a computed name.
        unclaimed = {
            name for name in changed.difference(*reached.values()) if not _seen.notes[own[name]].by_application
        }
        outdated = changed & wanted | unclaimed
        in_reach = own.keys() & set().union(*reached.values())
        while importers := {name for name in in_reach - outdated if _imports_of(own[name]) & outdated}:
            outdated |= importers
        dependents = [source for source in staying if source.given is None and reached[source.name] & outdated]
        renewed = [source for source in [*load, *dependents] if source.given is None]
        of_plugins = set().union(*(_modules_of(source, own) for source in renewed))
        outdated &= wanted.union(unclaimed, *(reached[source.name] for source in renewed))

        for name in sorted(outdated, key=lambda name: (name not in changed, name)):
            _refuse_if_stuck(own[name], is_of_a_plugin=name in of_plugins)
        imports = {name.partition(".")[0] for source in [*load, *renewed] for name in reached[source.name]}
        for library in _libraries.outdated_libraries(imports, _seen.plugin_packages):
            raise PluginError(f"{library} was installed again after this process had imported it. {_RESTART}")
        replaced_by_loading = set().union(*(_modules_of(source, own) for source in running))
        for name in sorted(outdated - replaced_by_loading):
            self._take(name)
        # One that imports another reaches more, and must find the other's new version. A new one keeps its place.
        return sorted([*load, *dependents], key=lambda each: len(reached[each.name]) if each in running else math.inf)

    def _take(self, name: str) -> None:
        module = self._taken[name] = sys.modules.pop(name)
        forget_bytecode(module)
        package, _, attribute = name.rpartition(".")
        if getattr(sys.modules.get(package), attribute, None) is module:
            delattr(sys.modules[package], attribute)  # or `from package import module` would find the old one

    def undo(self) -> None:
        sys.modules.update(self._taken)
        for name, module in self._taken.items():
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:
                setattr(sys.modules[package], attribute, module)


def _has_changed(module: ModuleType) -> bool:
    note = _seen.notes.get(module)
    return note is not None and note.version != _version_of(str(module.__file__))


def _refuse_if_stuck(module: ModuleType, *, is_of_a_plugin: bool) -> None:
    file = Path(str(module.__file__))
    if file.suffix != ".py":
        raise PluginError(f"{file.name} has changed, and compiled code cannot be imported again. {_RESTART}")
    if _seen.notes[module].by_application and not is_of_a_plugin:
        what = "has changed" if _has_changed(module) else "imports a module that has changed"
        raise PluginError(f"{file.name} {what}, and the application itself has imported it. Restart the application.")
