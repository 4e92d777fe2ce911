"""The plugin host. Every change builds the next generation aside, and publishes it with one assignment."""

import graphlib
import importlib
from collections.abc import Awaitable, Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Literal, Protocol

import anyio
import msgspec
from anyio.abc import TaskGroup

from .._mounts._hooks import Hooks
from .._mounts._mount import Mount, contract_of
from .._mounts._table import MountTable
from .._mounts._tool import Tool
from .._storage._runtime import logger
from .._storage._waking import Signal
from .._values._config import Config, KernelKeys, kernel_keys, refuse_unknown
from .._values._errors import Interrupted, InvalidInput, PluginError, locate
from .._values._installed import entry_points
from ._definition import Definition
from ._elsewhere import LOADERS, StandIn, stand_in_for
from ._inject import Signatures
from ._instance import Instance
from ._own_modules import Renewal, is_third_party, note_imports
from ._plugin import Plugin
from ._source import Source

_START_DEADLINE = 120.0
_CLOSE_DEADLINE = 10.0
Excusable = Callable[[Source, Definition | None], bool]


class PluginStatus(msgspec.Struct, frozen=True):
    """A degraded plugin runs, but a part of it does not. `error` on an active one is that of a failed reload."""

    name: str
    state: Literal["loading", "active", "degraded", "draining", "failed"]
    source: str
    error: str | None = None


class Pinner(Protocol):
    """An attempt, or a call from another process."""

    def interrupt(self, reason: Exception, replaced: Container[str]) -> bool: ...


class Host:
    def __init__(self, tasks: TaskGroup, config: Config, services: Mapping[type, Any]) -> None:
        self.config = config
        self.plugins: dict[str, Instance] = {}  # in load order, which a reload keeps
        self.failures: dict[str, tuple[Source, str]] = {}
        self.left_out: Collection[str] = ()  # by an order. The config may still have their sections.
        self._tasks = tasks
        self._supplied = [Mount(kind.__name__, contract_of(kind), "", service) for kind, service in services.items()]
        self._table: MountTable | None = None
        self._number = 0
        self._hooks = Hooks([])
        self._open: list[Instance] = []  # in the order in which they started
        self._next: dict[str, Instance] = {}  # the generation that is being built
        self._pins: dict[Pinner, Mapping[str, Instance]] = {}
        self._released = Signal()
        self._listeners: list[Callable[[], None]] = []
        self._lock = anyio.Lock()

    @property
    def table(self) -> MountTable:
        if self._table is None:  # built on first use, so that a thousand mounts make one generation
            self._number += 1
            self._table = MountTable(self._number, [*self._supplied, *_mounts_of(self.plugins)], self._hooks)
        return self._table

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

    def touch(self, plugin: Instance | None = None) -> None:
        """Say that mounts have changed, so that the next turn gets a new generation."""
        if plugin is None or self.plugins.get(plugin.name) is plugin:
            self._table = None
            for listener in self._listeners:
                listener()

    async def redact(self, text: str) -> str:
        return await self._hooks.run_redact_error(text)

    def around_thread(self, name: str) -> AbstractContextManager[None]:
        return self.table.hooks.around_thread(name)

    def check_free(self, plugin: Instance, mount: Mount) -> None:
        """Raise if another plugin of the same generation has mounted that name."""
        if mount.fallback:
            return
        generation = self._next if plugin in self._next.values() else self.plugins
        for other in generation.values():
            rival = other.mounts.get((mount.contract, mount.name))
            if rival and not rival.fallback and other.name != plugin.name:
                raise PluginError(f'"{mount.name}" is already mounted by plugin "{other.name}"')

    def status(self) -> list[PluginStatus]:
        found = [self._status_of(plugin) for plugin in self._open]
        for name, (source, error) in self.failures.items():
            if name not in self.plugins:  # it has never started
                found.append(PluginStatus(name, "failed", str(source), error))
        return found

    def _status_of(self, plugin: Instance) -> PluginStatus:
        name = plugin.name
        source = str(plugin.definition.source)
        if not plugin.published.is_set and self.plugins.get(name) is not plugin:
            return PluginStatus(name, "loading", source)
        if self.plugins.get(name) is not plugin:
            return PluginStatus(name, "draining", source)
        error = None
        if plugin.error:
            error = locate(plugin.error)
        elif name in self.failures:
            _, error = self.failures[name]
        if plugin.closed.is_set:
            return PluginStatus(name, "failed", source, error)
        if plugin.tasks.trouble:
            return PluginStatus(name, "degraded", source, plugin.tasks.trouble)
        return PluginStatus(name, "active", source, error)

    async def change(
        self,
        load: Collection[Source] = (),
        unload: Collection[str] = (),
        config: Config | None = None,
        excusable: Excusable = lambda source, definition: False,
        only: Callable[[Definition], bool] = lambda definition: True,
        vet: Callable[[list[Mount]], Awaitable[None]] | None = None,
    ) -> None:
        """Load or reload, unload and reconfigure, all or nothing. Plugins whose inputs change start again.

        Those start that `only` accepts, and those that they need. `vet` may refuse their mounts, by raising.
        """
        async with self._lock:
            definitions = {name: plugin.definition for name, plugin in self.plugins.items() if name not in unload}
            imported: list[Definition] = []
            importlib.invalidate_caches()
            renewal = Renewal()
            third_party = [source for source in load if is_third_party(source)]
            try:
                if third_party:
                    load = self._renew(renewal, load, definitions)
                for source in load:
                    with self._blaming(source, excusable(source, None)):
                        definition = await self._read(source, config or self.config)
                        imported.append(definition)
                        definitions[source.name] = definition
                        self.failures.pop(source.name, None)
                if config and all(source.installed for source, _ in self.failures.values()):
                    self._check_claimed(config, definitions)
                await self._start_all(definitions, config or self.config, excusable, only)
                if vet:
                    await vet(_mounts_of(self._next))
            except BaseException:
                await self._abandon(imported)
                renewal.undo()
                raise
            finally:
                if third_party:
                    note_imports(third_party)
                started = self._next
                self._next = {}
            for name in unload:
                self.failures.pop(name, None)
            for definition in imported:
                if definition.name not in started:
                    await definition.discard()
                elif definition.name in self.plugins:  # an unload goes back to before the first version
                    definition.imported.replaced = self.plugins[definition.name].definition.imported.replaced
            in_load_order = {name: started[name] for name in definitions if name in started}
            await self._publish(in_load_order, config or self.config)

    def _renew(self, renewal: Renewal, load: Collection[Source], running: Mapping[str, Definition]) -> list[Source]:
        """All that must load, now that some modules may have changed."""
        third_party = [*filter(is_third_party, load)]
        is_start = not self.plugins
        note_imports(third_party, by_application=is_start, just_now=is_start)
        if is_start:  # an earlier kernel of this process may have imported them
            with suppress(PluginError):
                renewal.begin(third_party, [])
            return [*load]
        with self._blaming(third_party[0], excused=False):
            renewed = renewal.begin(
                third_party, [each.source for each in running.values() if is_third_party(each.source)]
            )
        return [*(source for source in load if source not in third_party), *renewed]

    async def _read(self, source: Source, config: Config) -> Definition:
        fresh = source.name in self.plugins
        if source.loader:
            return Definition(source, stand_in=await stand_in_for(source, config, fresh=fresh))
        return Definition(source, fresh=fresh)

    async def _abandon(self, imported: list[Definition]) -> None:
        """Undo a change that has failed: close what it started, and put back the modules that it replaced."""
        unpublished = [plugin for plugin in self._open if not plugin.published.is_set]
        for plugin in reversed(unpublished):
            await self._close(plugin)
        for definition in reversed(imported):
            await definition.discard()

    def _check_claimed(self, config: Config, definitions: Mapping[str, Definition]) -> None:
        keys = kernel_keys(config)
        sections = [name for each in definitions.values() for name in each.sections]
        sections += entry_points(LOADERS)
        try:
            if not self.left_out:
                refuse_unknown(config, config.data, [*KernelKeys.__struct_fields__, *sections], "")
            refuse_unknown(config, keys.plugin, [*definitions, *keys.disabled, *self.left_out], "plugin")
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
        self,
        definitions: dict[str, Definition],
        config: Config,
        excusable: Excusable,
        only: Callable[[Definition], bool],
    ) -> None:
        """Fill `_next`. A running plugin is kept if its code, its settings and its providers are all the same."""
        supplied = [*self._supplied, Mount("config", contract_of(Config), "", config)]
        supplied_contracts = {mount.contract for mount in supplied}
        contracts = {contract_of(Plugin), *supplied_contracts}
        for definition in definitions.values():
            contracts.update(definition.contracts())

        needs: dict[str, set[str]] = {}
        signatures: dict[str, Signatures] = {}
        for name, definition in definitions.items():
            with self._blaming(definition.source, excusable(definition.source, definition)):
                signatures[name] = definition.analyse(contracts)
                needs[name] = {need.contract for signature in signatures[name].values() for need in signature.needs}
        for name, definition in definitions.items():
            if definition.stand_in and name in needs:
                with self._blaming(definition.source, excusable(definition.source, definition)):
                    own = needs.pop(name)
                    _refuse_shared_services(definition.stand_in, needs, definitions, supplied_contracts)
                    needs[name] = own
        providers = _providers(needs, definitions)
        order = _in_order(providers, [name for name in providers if only(definitions[name])])

        # A version that may well be kept holds its names from the start, so that the newcomer is the one refused.
        self._next = {
            name: plugin for name, plugin in self.plugins.items() if definitions.get(name) is plugin.definition
        }
        for name in order:
            definition = definitions[name]
            running = self._next.pop(name, None)
            settings = definition.settings(config)
            its_providers = [self._next[other] for other in providers[name] if other in self._next]
            is_configured = definition.is_configured(config)
            inputs: list[Any] = [settings, its_providers]
            if contract_of(Plugin) in needs[name]:
                inputs.append(is_configured)
            if contract_of(Config) in needs[name]:
                inputs.append(config.data)
            if running and running.inputs == inputs:
                self._next[name] = running
                continue
            offered = list(supplied)
            offered += [Mount("settings", contract, name, value) for contract, value in settings.items()]
            for provider in its_providers:
                offered += [mount for mount in provider.mounts.values() if mount.contract not in supplied_contracts]
            with self._blaming(definition.source, excusable(definition.source, definition)):
                plugin = Instance(definition, signatures[name], self, offered, contracts, is_configured)
                await self._start(plugin, inputs)

    async def _start(self, plugin: Instance, inputs: Any) -> None:
        plugin.inputs = inputs
        self._next[plugin.name] = plugin
        self._open.append(plugin)
        if not await plugin.start(self._tasks, _START_DEADLINE):
            del self._next[plugin.name]
            await self._close(plugin)
            raise plugin.error or PluginError(f"it did not start within {_START_DEADLINE:g} s")

    async def _publish(self, plugins: dict[str, Instance], config: Config) -> None:
        current = [plugin for plugin in reversed(self._open) if self.plugins.get(plugin.name) is plugin]
        old = [plugin for plugin in current if plugins.get(plugin.name) is not plugin]
        hooks = Hooks([hook for plugin in plugins.values() for hook in plugin.hooks])
        self.plugins = plugins
        self._hooks = hooks
        self.config = config
        self.touch()
        with anyio.move_on_after(_CLOSE_DEADLINE, shield=True):
            for plugin in old:
                if plugin.name not in plugins:
                    plugin.definition.imported.undo()
                await plugin.retire()
        for plugin in plugins.values():
            plugin.published.set()
        if self._pinning(old):
            self._tasks.start_soon(self._drain, old)
        else:
            await self._drain(old)

    def _pinning(self, plugins: list[Instance]) -> list[Pinner]:
        """The attempts that still use one of these versions."""
        return [
            attempt
            for attempt, pinned in self._pins.items()
            if any(pinned.get(plugin.name) is plugin for plugin in plugins)
        ]

    async def _drain(self, plugins: list[Instance]) -> None:
        """Close old versions once nothing pins them. After the deadline, wait only for other plugins' effects."""
        tools = {name for plugin in plugins for contract, name in plugin.mounts if contract == contract_of(Tool)}
        reason = Interrupted("a plugin that it uses was replaced")
        all_halted = False
        await self._unpinned(plugins, kernel_keys(self.config).worker.drain)
        while not all_halted:
            halted = [attempt.interrupt(reason, tools) for attempt in self._pinning(plugins)]
            all_halted = all(halted)
            await self._unpinned(plugins, _CLOSE_DEADLINE)
        for plugin in plugins:
            await self._close(plugin)

    async def _unpinned(self, plugins: list[Instance], patience: float) -> None:
        with anyio.move_on_after(patience):
            while self._pinning(plugins):
                await self._released.next.wait()

    async def _close(self, plugin: Instance) -> None:
        with anyio.CancelScope(shield=True):
            await plugin.close(_CLOSE_DEADLINE)
        if plugin in self._open:
            self._open.remove(plugin)

    async def close(self) -> None:
        for plugin in self._open[::-1]:
            await self._close(plugin)
        for plugin in self.plugins.values():
            if plugin.definition.source.path:  # an installed module may be in use elsewhere in the process
                plugin.definition.imported.undo()


def _mounts_of(plugins: Mapping[str, Instance]) -> list[Mount]:
    return [mount for plugin in plugins.values() for mount in plugin.mounts.values()]


def _refuse_shared_services(
    stand_in: StandIn, needs: Mapping[str, set[str]], definitions: Mapping[str, Definition], supplied: set[str]
) -> None:
    """`needs` are those of the other plugins."""
    why = "A service is a live object, which cannot pass between processes. Load it under `plugins` instead."
    for contract in supplied.intersection(stand_in.needs):
        raise PluginError(f"it needs a {contract} of the worker's. {why}")
    for other, needed in needs.items():
        elsewhere = definitions[other].stand_in
        for contract in {*needed, *(elsewhere.needs if elsewhere else ())}.intersection(stand_in.provides):
            raise PluginError(f'plugin "{other}" needs its {contract}. {why}')
        for contract in set(definitions[other].provides.values()).intersection(stand_in.needs):
            raise PluginError(f'it needs the {contract} of plugin "{other}". {why}')


def _providers(needs: Mapping[str, set[str]], definitions: Mapping[str, Definition]) -> dict[str, list[str]]:
    """For each plugin, the others that provide a contract which it needs."""
    provided = {name: set(definitions[name].provides.values()) for name in needs}
    return {
        name: [other for other in needs if other != name and needed & provided[other]] for name, needed in needs.items()
    }


def _in_order(providers: Mapping[str, list[str]], wanted: list[str]) -> list[str]:
    """The wanted plugins and those that they need, each after its providers."""
    for name in wanted:  # grows while it is read
        wanted += [other for other in providers[name] if other not in wanted]
    try:
        return list(graphlib.TopologicalSorter({name: providers[name] for name in wanted}).static_order())
    except graphlib.CycleError as cycle:
        raise PluginError(f"these plugins need each other: {' -> '.join(cycle.args[1])}") from None
