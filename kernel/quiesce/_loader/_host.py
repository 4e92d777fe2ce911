"""The plugin host. Every change builds the next generation aside, and publishes it with one assignment."""

import graphlib
import importlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Protocol

import anyio
import msgspec
from anyio.abc import TaskGroup

from .._edge._attempt import Interrupted
from .._mounts._hooks import Hooks
from .._mounts._mount import Generation, Mount, contract_of
from .._storage._runtime import Signal, logger
from .._values._config import Config
from .._values._errors import InvalidInput, PluginError, locate
from ._definition import Definition
from ._inject import Signature
from ._plugin import Plugin
from ._source import Source

_START_DEADLINE = 120.0
_CLOSE_DEADLINE = 10.0


class PluginStatus(msgspec.Struct, frozen=True):
    """`error` on an active plugin is that of a failed reload or background task."""

    name: str
    state: Literal["loading", "active", "draining", "failed"]
    source: str
    error: str | None = None


class Pinner(Protocol):
    """An attempt, or a call from another process."""

    def halt(self, reason: Exception, *, now: bool = False) -> None: ...


class Host:
    def __init__(self, tasks: TaskGroup, config: Config, services: Mapping[type, Any]) -> None:
        self.config = config
        self.plugins: dict[str, Plugin] = {}  # in load order, which a reload keeps
        self.failures: dict[str, tuple[Source, str]] = {}
        self._tasks = tasks
        self._supplied = [Mount(kind.__name__, contract_of(kind), "", service) for kind, service in services.items()]
        self._generation: Generation | None = None
        self._number = 0
        self._hooks = Hooks([])
        self._open: list[Plugin] = []  # in the order in which they started
        self._next: dict[str, Plugin] = {}
        self._pins: dict[Pinner, Mapping[str, Plugin]] = {}
        self._released = Signal()
        self._listeners: list[Callable[[], None]] = []
        self._lock = anyio.Lock()

    @property
    def generation(self) -> Generation:
        if self._generation is None:  # built on first use, so that a thousand mounts make one generation
            mounts = [mount for plugin in self.plugins.values() for mount in plugin._mounts.values()]
            self._number += 1
            self._generation = Generation(self._number, [*self._supplied, *mounts], self._hooks)
        return self._generation

    @contextmanager
    def pin(self, attempt: Pinner) -> Iterator[None]:
        self._pins[attempt] = self.plugins
        try:
            yield
        finally:
            del self._pins[attempt]
            self._released.fire()

    @contextmanager
    def on_change(self, listener: Callable[[], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def touch(self, plugin: Plugin | None = None) -> None:
        if plugin is None or self.plugins.get(plugin.name) is plugin:
            self._generation = None
            for listener in self._listeners:
                listener()

    def check_free(self, plugin: Plugin, mount: Mount) -> None:
        for other in (self._next if plugin in self._next.values() else self.plugins).values():
            rival = other._mounts.get((mount.contract, mount.name)) if other.name != plugin.name else None
            if rival and not rival.fallback and not mount.fallback:
                raise PluginError(f'"{mount.name}" is already mounted by plugin "{other.name}"')

    def status(self) -> list[PluginStatus]:
        found = []
        for plugin in self._open:
            current = self.plugins.get(plugin.name) is plugin
            error = locate(plugin._error) if plugin._error else self.failures.get(plugin.name, (None, None))[1]
            state: Any = "draining" if plugin._published.is_set else "loading"
            state = ("failed" if plugin._closed.is_set else "active") if current else state
            found.append(PluginStatus(plugin.name, state, str(plugin._definition.source), error if current else None))
        failed = ((name, failure) for name, failure in self.failures.items() if name not in self.plugins)
        return [*found, *(PluginStatus(name, "failed", str(source), error) for name, (source, error) in failed)]

    async def change(
        self,
        load: Collection[Source] = (),
        unload: Collection[str] = (),
        config: Config | None = None,
        excusable: Callable[[Source, Definition | None], bool] = lambda source, definition: False,
    ) -> None:
        """Load or reload, unload and reconfigure, all or nothing. Plugins whose inputs change start again."""
        async with self._lock:
            definitions = {name: plugin._definition for name, plugin in self.plugins.items() if name not in unload}
            imported: list[Definition] = []
            importlib.invalidate_caches()
            try:
                for source in load:
                    with self._blaming(source, excusable(source, None)):
                        imported.append(Definition(source, fresh=source.name in self.plugins))
                        definitions[source.name] = imported[-1]
                        self.failures.pop(source.name, None)
                if config and all(source.installed for source, _ in self.failures.values()):
                    sections = [section for definition in definitions.values() for section in definition.sections]
                    self._check_claimed(config, sections, [*definitions, *config._own.disabled])
                await self._start_all(definitions, config or self.config, excusable)
            except BaseException:
                for plugin in [p for p in reversed(self._open) if not p._published.is_set]:
                    await self._close(plugin)
                for definition in reversed(imported):
                    definition.imported.undo()
                raise
            finally:
                started, self._next = self._next, {}
            for name in unload:
                self.failures.pop(name, None)
            for definition in imported:
                if definition.name not in started:
                    definition.imported.undo()
                elif old := self.plugins.get(definition.name):  # an unload goes back to before the first version
                    definition.imported.replaced = old._definition.imported.replaced
            await self._publish({name: started[name] for name in definitions if name in started}, config or self.config)

    def _check_claimed(self, config: Config, sections: list[str], plugins: list[str]) -> None:
        try:
            config._check_claimed(sections, plugins)
        except InvalidInput as error:
            if not self.failures:
                raise
            broken = "".join(f'\nplugin "{name}" failed to load: {why}' for name, (_, why) in self.failures.items())
            raise PluginError(f"{error} It may belong to a plugin that failed.{broken}") from None

    @contextmanager
    def _blaming(self, source: Source, excused: bool) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.failures[source.name] = source, locate(error)
            kept = " and its previous version stays active" if source.name in self.plugins else ""
            message = f'plugin "{source.name}" failed to load{kept}: {locate(error)}'
            if not excused:
                raise PluginError(message) from error
            logger.warning("%s", message)

    async def _start_all(
        self, definitions: dict[str, Definition], config: Config, excusable: Callable[[Source, Definition | None], bool]
    ) -> None:
        supplied = [*self._supplied, Mount("config", contract_of(Config), "", config)]
        contracts = {contract_of(Plugin), *(m.contract for m in supplied)}
        contracts.update(contract for definition in definitions.values() for contract in definition.contracts())
        needs: dict[str, set[str]] = {}
        signatures: dict[str, dict[Any, Signature]] = {}
        for name, definition in definitions.items():
            with self._blaming(definition.source, excusable(definition.source, definition)):
                signatures[name] = definition.analyse(contracts)
                needs[name] = {need.contract for signature in signatures[name].values() for need in signature.needs}
        providers = {
            name: [o for o in needs if o != name and not wanted.isdisjoint(definitions[o].provides.values())]
            for name, wanted in needs.items()
        }
        try:
            order = list(graphlib.TopologicalSorter(providers).static_order())
        except graphlib.CycleError as cycle:
            raise PluginError(f"these plugins need each other: {' -> '.join(cycle.args[1])}") from None
        # A version that may well be kept holds its names from the start, so that the newcomer is the one refused.
        self._next = {name: p for name, p in self.plugins.items() if definitions.get(name) is p._definition}
        for name in order:
            definition, running = definitions[name], self._next.pop(name, None)
            settings = definition.settings(config)
            sources = [self._next[other] for other in providers[name] if other in self._next]
            inputs = settings, sources, config.data if contract_of(Config) in needs[name] else None
            if running and running._inputs == inputs:
                self._next[name] = running
                continue
            offered = [*supplied, *(Mount("settings", contract, name, value) for contract, value in settings.items())]
            given = {mount.contract for mount in supplied}
            offered += [m for source in sources for m in source._mounts.values() if m.contract not in given]
            with self._blaming(definition.source, excusable(definition.source, definition)):
                await self._start(Plugin(definition, signatures[name], self, offered, contracts, inputs))

    async def _start(self, plugin: Plugin) -> None:
        self._next[plugin.name] = plugin
        self._open.append(plugin)
        self._tasks.start_soon(plugin._live)
        if not await plugin._ready.wait(_START_DEADLINE) or not plugin._started:
            del self._next[plugin.name]
            await self._close(plugin)
            raise plugin._error or PluginError(f"it did not start within {_START_DEADLINE:g} s")

    async def _publish(self, plugins: dict[str, Plugin], config: Config) -> None:
        old = [plugin for plugin in reversed(self._open) if self.plugins.get(plugin.name) is plugin]
        old = [plugin for plugin in old if plugins.get(plugin.name) is not plugin]
        hooks = Hooks([hook for plugin in plugins.values() for hook in plugin._hooks])
        self.plugins, self._hooks, self.config = plugins, hooks, config
        self.touch()
        with anyio.move_on_after(_CLOSE_DEADLINE, shield=True):
            for plugin in old:
                if plugin.name not in plugins:
                    plugin._definition.imported.undo()
                await plugin._retire()
        for plugin in plugins.values():
            plugin._published.set()
        if self._pinning(old):
            self._tasks.start_soon(self._drain, old)
        else:
            await self._drain(old)

    def _pinning(self, plugins: list[Plugin]) -> list[Pinner]:
        return [attempt for attempt, pinned in self._pins.items() if any(pinned.get(p.name) is p for p in plugins)]

    async def _drain(self, plugins: list[Plugin]) -> None:
        for patience in (self.config._own.worker.drain, _CLOSE_DEADLINE):
            with anyio.move_on_after(patience):
                while self._pinning(plugins):
                    await self._released.next.wait()
            for attempt in self._pinning(plugins):
                attempt.halt(Interrupted("a plugin that it uses was replaced"), now=True)
        for plugin in plugins:
            await self._close(plugin)

    async def _close(self, plugin: Plugin) -> None:
        with anyio.CancelScope(shield=True):
            await plugin._close(_CLOSE_DEADLINE)
        if plugin in self._open:
            self._open.remove(plugin)

    async def close(self) -> None:
        for plugin in self._open[::-1]:
            await self._close(plugin)
        for plugin in self.plugins.values():
            if plugin._definition.source.path:  # an installed module may be in use elsewhere in the process
                plugin._definition.imported.undo()
