"""One plugin in a process that has no kernel."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from .._mounts._hooks import Hook, Hooks
from .._mounts._marked import note_plugin_elsewhere
from .._mounts._mount import Mount, contract_of
from .._storage._waking import background
from .._values._config import Config
from .._values._errors import InvalidInput, PluginError, locate
from ._definition import Definition
from ._inject import AroundThread
from ._instance import Instance
from ._plugin import Plugin
from ._source import resolve

_START_DEADLINE = 120.0
_CLOSE_DEADLINE = 8.0


class LonePlugin:
    """Imports a plugin, to run it without a kernel. `supplied` are the types that `running` will be given.

    `sections` are those of the config that it claims. `provides` and `needs` are the contracts of the services that it
    offers, and of those that it asks other plugins for. `others` gives the targets of the plugins that have names of
    their own, by those names, so that it can refer to their handlers by function.
    """

    def __init__(
        self, name: str, target: str, config: Config, supplied: list[type], others: Mapping[str, str] | None = None
    ) -> None:
        for other_name, other_target in (others or {}).items():
            with suppress(InvalidInput):  # it is not installed here, so none of its functions can be imported
                for other in resolve(other_target, config.root):
                    note_plugin_elsewhere(other.imported_as(), other_name)
        with _as_plugin_error():
            source = next(resolve(target, config.root))
            self._definition = Definition(replace(source, name=name))
            self._contracts = {*map(contract_of, [Plugin, Config, *supplied]), *self._definition.contracts()}
            self._signatures = self._definition.analyse(self._contracts)
        needed = {need.contract for signature in self._signatures.values() for need in signature.needs}
        self.sections = self._definition.sections
        self.provides = list(self._definition.provides.values())
        self.needs = sorted(needed - self._contracts)
        self._instance: Instance | None = None

    @asynccontextmanager
    async def running(
        self, config: Config, services: Mapping[type, Any], on_change: Callable[[], None], around_thread: AroundThread
    ) -> AsyncIterator[None]:
        """Start its providers and lifespans, or raise `PluginError`. Its tasks wait for `go_live`."""
        offered = [Mount(kind.__name__, contract_of(kind), "", each) for kind, each in services.items()]
        offered.append(Mount("config", contract_of(Config), "", config))
        with _as_plugin_error():
            settings = self._definition.settings(config)
        offered += [Mount("settings", contract, self._definition.name, value) for contract, value in settings.items()]
        host = _Host(on_change, around_thread)
        instance = Instance(self._definition, self._signatures, host, offered, self._contracts, is_configured=True)
        self._instance = instance
        async with background() as tasks:
            try:
                if not await instance.start(tasks, _START_DEADLINE):
                    late = f"it did not start within {_START_DEADLINE:g} s"
                    raise PluginError(locate(instance.error) if instance.error else late)
                host.hooks = Hooks(instance.hooks)
                yield
            finally:
                await instance.close(_CLOSE_DEADLINE)

    @property
    def mounts(self) -> list[Mount]:
        return list(self._instance.mounts.values()) if self._instance else []

    @property
    def hooks(self) -> list[Hook]:
        """Each has a `name`, its `parameters`, pluggy's `options`, and `run`, which takes all that its spec offers."""
        return self._instance.hooks if self._instance else []

    @property
    def trouble(self) -> str | None:
        """Why it is degraded, if it is."""
        return self._instance.tasks.trouble if self._instance else None

    def go_live(self) -> None:
        if self._instance:
            self._instance.published.set()

    async def retire(self) -> None:
        """End its background tasks."""
        if self._instance:
            await self._instance.retire()


@contextmanager
def _as_plugin_error() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise PluginError(locate(error)) from None


class _Host:
    def __init__(self, on_change: Callable[[], None], around: Callable[[str], AbstractContextManager[None]]) -> None:
        self.hooks = Hooks([])
        self._on_change = on_change
        self._around = around

    @contextmanager
    def around_thread(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.hooks.around_thread(name))
            stack.enter_context(self._around(name))
            yield

    def check_free(self, plugin: Instance, mount: Mount) -> None:
        """There is no other plugin to clash with."""

    def touch(self, plugin: Instance) -> None:
        self._on_change()

    async def redact(self, text: str) -> str:
        return text
