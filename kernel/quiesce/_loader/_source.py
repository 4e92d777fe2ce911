"""Where plugins come from: entry points, modules, files and folders."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .._mounts._marked import RENAMED_MODULE
from .._values._errors import InvalidInput
from .._values._installed import entry_points

_added_folders: dict[str, str] = {}  # what each plugin's module has put on sys.path


@dataclass(frozen=True)
class Source:
    name: str
    module: str = ""
    path: Path | None = None  # a file, or a package's folder
    given: Any = None  # a module or object that the application passed
    installed: bool = False
    loader: str = ""  # the section of the config that runs it outside this process
    table: str = ""  # a digest of its table there, so that an edit of that loads it again
    wrap: Callable[[Any], Any] | None = None  # gives what to mount in place of each service

    def __str__(self) -> str:
        if self.loader:
            return f"{self.path or self.module} ({self.loader})"
        return str(self.path or self.module or "the application")

    def imported_as(self) -> str:
        """The name by which another plugin imports it."""
        return self.path.name.removesuffix(".py") if self.path else self.module

    def files(self) -> list[Path]:
        """What to watch for changes: the plugin's own file or folder, unless an installer put it there."""
        file = self.path or getattr(sys.modules.get(self.module), "__file__", None)
        if file is None or "site-packages" in str(file) or self.module.startswith("quiesce_plugins."):
            return []
        return [Path(file).parent if Path(file).name == "__init__.py" else Path(file)]

    def load(self, *, fresh: bool) -> tuple[Any, "Imported"]:
        """Import the plugin. If that fails, the modules that it would have replaced are put back."""
        if self.given is not None:
            return self.given, Imported("", {})
        name = self._module_name()
        imported = Imported(name, {})
        if fresh or self.path:
            imported.replaced = _take_modules(name)
        for old in imported.replaced.values():
            forget_bytecode(old)
        shared = name in sys.modules
        bytecode = sys.dont_write_bytecode
        sys.dont_write_bytecode = bytecode or self.path is not None
        try:
            module = self._execute(name, self.path) if self.path else importlib.import_module(name)
        except BaseException:
            imported.undo()
            raise
        finally:
            sys.dont_write_bytecode = bytecode
        if shared:  # something else had imported it, so an unload must leave it
            return module, Imported("", {})
        return module, imported

    def _module_name(self) -> str:
        if self.path is None:
            return self.module
        folder = str(self.path.parent)
        name = self.path.name.removesuffix(".py")
        ours = folder not in sys.path or folder in _added_folders.values()
        if folder not in sys.path:
            sys.path.append(folder)  # last, so that it finds its neighbours and hides nothing
        spec = None
        with suppress(ValueError, ImportError):
            spec = importlib.util.find_spec(name) if name.isidentifier() else None
        if not (spec and spec.origin and Path(spec.origin) in (self.path, self.path / "__init__.py")):
            name = RENAMED_MODULE + name.replace(".", "_")
        if ours:
            _added_folders[name] = folder
        return name

    @staticmethod
    def _execute(name: str, path: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location(name, path / "__init__.py" if path.is_dir() else path)
        assert spec and spec.loader and spec.origin
        try:
            importlib.util.decode_source(Path(spec.origin).read_bytes())
        except (SyntaxError, UnicodeDecodeError):
            raise InvalidInput(f"{spec.origin} is not UTF-8 text. Save it as UTF-8.") from None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


@dataclass
class Imported:
    """The modules that one import brought in, and those that it replaced."""

    name: str
    replaced: dict[str, ModuleType]

    def undo(self) -> None:
        _take_modules(self.name)
        sys.modules.update(self.replaced)
        folder = None if self.replaced else _added_folders.pop(self.name, None)
        if folder in sys.path and folder not in _added_folders.values():
            sys.path.remove(folder)


def forget_bytecode(module: ModuleType) -> None:
    """It is keyed by the second, and would hide a quick edit."""
    with suppress(OSError, TypeError):
        os.unlink(getattr(module.__spec__, "cached", None))  # type: ignore[arg-type]


def _take_modules(name: str) -> dict[str, ModuleType]:
    return {key: sys.modules.pop(key) for key in list(sys.modules) if name and (key + ".").startswith(name + ".")}


def _is_plugin(path: Path) -> bool:
    return (path.suffix == ".py" and path.is_file()) or (path / "__init__.py").is_file()


def _plugins_in(folder: Path) -> list[Path]:
    children = sorted(folder.iterdir())
    return [each for each in children if _is_plugin(each) and not each.name.startswith(("_", ".", "test_", "conftest"))]


def _is_only_a_namesake(target: Any, folder: Path) -> bool:
    """The folder from which a plugin is installed often has its name, as `quiesce new plugin` gives it."""
    is_a_name = isinstance(target, str) and target == folder.name
    return is_a_name and (folder / "pyproject.toml").is_file() and not _plugins_in(folder)


def _source_at(path: Path) -> Source:
    name = path.name.removesuffix(".py")
    if name in entry_points("quiesce"):  # memory.py is a likely name, and must not displace an installed plugin
        name = f"local-{name}"
    return Source(name, path=path)


def installed() -> list[Source]:
    return [Source(name, point.module, installed=True) for name, point in entry_points("quiesce").items()]


def resolve(target: Any, root: Path) -> Iterator[Source]:
    """The plugins that a file, folder, module name or module stands for. A folder that is no package holds many."""
    if isinstance(target, Source):
        yield target
        return
    if not isinstance(target, (str, os.PathLike)):
        yield Source(getattr(target, "__name__", type(target).__name__).rpartition(".")[2], given=target)
        return
    text = os.fspath(target)
    path = (root / Path(target).expanduser()).resolve()
    if _is_plugin(path):
        yield _source_at(path)
    elif path.is_dir() and not _is_only_a_namesake(target, path):
        yield from map(_source_at, _plugins_in(path))
    elif isinstance(target, str) and (known := [each for each in installed() if text in (each.name, each.module)]):
        yield Source(known[0].name, known[0].module)
    elif isinstance(target, str) and not text.endswith(".py") and all(part.isidentifier() for part in text.split(".")):
        yield Source(text.rpartition(".")[2], text)
    else:
        raise InvalidInput(f'there is no plugin "{text}": {path} is not a Python file or a folder')
