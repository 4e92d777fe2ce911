"""Which plugins a kernel should have, by what is installed, what its config names and what the application gave."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._storage._runtime import logger
from .._values._config import Config, kernel_keys
from .._values._errors import InvalidInput, PluginError, suggest
from .._values._installed import look_for_new_packages
from . import _source
from ._definition import Definition
from ._elsewhere import sources_elsewhere
from ._host import Host
from ._own_modules import files_imported_by
from ._source import Source


class Change(NamedTuple):
    load: list[Source]
    unload: list[str]
    wanted: dict[str, Source]


class Roster:
    def __init__(self, host: Host, given: list[Any]) -> None:
        self.configured: dict[str, Source] = {}  # as of the last config that was applied
        self.kept: dict[str, bool] = {}  # whether to load each, by the orders that the ledger keeps
        self._host = host
        self._given = given

    async def start(self, *, tolerant: bool) -> None:
        """Unless `tolerant`, fail if a plugin that the config names does: it may be a guard."""
        config = self._host.config

        def excusable(source: Source, definition: Definition | None) -> bool:
            if tolerant:
                return True
            if definition:
                return not definition.is_configured(config)
            return source.installed and source.name not in kernel_keys(config).plugin

        self.configured = self.wanted(config)
        await self._host.change(self.configured.values(), config=config, excusable=excusable)

    def keep(self, kept: dict[str, bool]) -> None:
        self.kept = kept
        self._host.left_out = [name for name, is_loaded in kept.items() if not is_loaded]

    def wanted(self, config: Config) -> dict[str, Source]:
        return {name: source for name, source in self._named(config).items() if self.kept.get(name, True)}

    def _named(self, config: Config) -> dict[str, Source]:
        keys = kernel_keys(config)
        disabled = [name for name in keys.disabled if not self.kept.get(name)]
        sources = {source.name: source for source in _source.installed() if source.name not in disabled}
        for target in [*keys.plugins, *self._given]:
            for source in _source.resolve(target, config.root):
                other = sources.get(source.name, source)
                if other != source and not (other.installed and other.module == source.module):
                    fix = f', or add disabled = ["{source.name}"] to the config' if other.installed else ""
                    raise InvalidInput(f'two plugins are named "{source.name}": {other} and {source}. Rename one{fix}.')
                sources[source.name] = source
        for source, in_process in sources_elsewhere(config):
            sources = {name: each for name, each in sources.items() if not _is_same_code(each, in_process)}
            if source.name in sources:
                problem = f"has the name of another plugin, {sources[source.name]}. Rename it."
                raise config.error(f"{source.loader}.{source.name}", problem)
            sources[source.name] = source
        return sources

    def known(self) -> dict[str, Source]:
        """The plugins that are loaded, or that failed to."""
        failed = {name: source for name, (source, _) in self._host.failures.items()}
        return failed | {name: plugin.definition.source for name, plugin in self._host.plugins.items()}

    def loaded(self, name: str) -> Source:
        known = self.known()
        if name not in known:
            raise PluginError(f'no plugin "{name}" is loaded.{suggest(name, known)}')
        return known[name]

    def available(self, name: str, config: Config) -> Source:
        """A plugin that is installed or configured here, perhaps only since the start."""
        look_for_new_packages()
        found = {source.name: source for source in _source.installed()} | self._named(config)
        if name not in found:
            raise PluginError(f'no plugin "{name}" is installed or in the config here.{suggest(name, found)}')
        return found[name]

    def change_for(self, config: Config, changed: Iterable[Path]) -> Change:
        """What to load and unload, given the config as it is now and the files that have changed."""
        paths = [path.resolve() for path in changed]
        wanted = self.wanted(config)
        load = {}
        unload = []
        for name, source in self.known().items():
            if name in self.configured and name not in wanted:
                unload.append(name)
            elif not _uses_any(source, paths):
                continue
            elif any(map(is_blank, source.files())):
                logger.warning(
                    'plugin "%s" is empty, so its previous version stays: delete the file to unload it', name
                )
            else:
                load[name] = source
        for name, source in wanted.items():
            if self.configured.get(name) != source:
                load[name] = source
        return Change(list(load.values()), unload, wanted)

    def watched_paths(self) -> list[Path]:
        config = self._host.config
        named = [config.root / entry for entry in kernel_keys(config).plugins]
        files = [file for source in self.known().values() for file in _files_of(source)]
        return sorted({path.resolve() for path in [config.path, *named, *files] if path and path.exists()})


def _is_same_code(one: Source, other: Source) -> bool:
    return not one.loader and (one.path, one.module) == (other.path, other.module)


def _files_of(source: Source) -> list[Path]:
    return [*source.files(), *files_imported_by(source)]


def _uses_any(source: Source, paths: list[Path]) -> bool:
    return any(path.is_relative_to(file.resolve()) for file in _files_of(source) for path in paths)


def is_blank(path: Path) -> bool:
    """An editor, a copy or a checkout empties a file before it writes it."""
    file = path / "__init__.py" if path.is_dir() else path
    return file.is_file() and not file.read_bytes().strip()
