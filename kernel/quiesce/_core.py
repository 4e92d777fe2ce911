"""What runs behind a `Kernel`: its parts, started and stopped in order."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup

from ._loader import _source
from ._loader._host import Host
from ._loader._roster import Roster, is_blank
from ._scheduler._control import Action, obey
from ._scheduler._kept_orders import read_kept_orders
from ._scheduler._lending import Lender
from ._scheduler._scheduler import Scheduler
from ._storage._bus import Driver
from ._storage._paging import Span
from ._storage._runtime import Runtime, logger
from ._storage._waking import POLL, background
from ._triggers._format import check_format
from ._triggers._registry import Registry
from ._triggers._retention import keep_expiring
from ._triggers._router import Router
from ._triggers._service import service_of
from ._values._config import Config, encryption_key, kernel_keys
from ._values._errors import LedgerError, QuiesceError
from ._values._event import Event
from ._values._installed import entry_points
from ._values._records import CHANGED, INSISTING, OUTBOX, Delivery

Role = Literal["worker", "caller", "inspector", "client"]
_CURRENT = ("active", "degraded")
_LONGEST_ERROR = 1000  # in a heartbeat


class Core:
    def __init__(
        self,
        role: Role,
        runtime: Runtime,
        owner: TaskGroup,
        config: Config,
        given: list[Any],
        services: Mapping[type, Any],
    ) -> None:
        self.role = role
        self.runtime = runtime
        self.services = services
        self.host = Host(owner, config, services)
        self.roster = Roster(self.host, given)
        self.lender = Lender(runtime, self.host)
        self._renamed: dict[str, str] = {}  # each handler's name, by the names that it had under a trigger
        self.scheduler: Scheduler | None = None
        if role in ("worker", "caller"):
            self.scheduler = Scheduler(runtime, self.host, self._renamed, role == "caller")
        self.registry: Registry | None = None  # of a worker whose plugins have started
        self._prepared: object = None  # the last generation whose triggers are known to be recorded
        self._has_posted = False  # through an app's connection

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await check_format(self.runtime, upgrade=self.scheduler is not None)
        try:
            if self.role != "client":
                self.roster.keep(await read_kept_orders(self.runtime.ledger))
                await self.roster.start(tolerant=self.role == "inspector")
            async with (
                self.runtime.bus.subscribe(INSISTING, self.runtime.lines.hear),
                self.runtime.bus.subscribe(CHANGED, self.runtime.hear_change),
                background() as tasks,
            ):
                if self.role == "worker":
                    await self._start_routing(tasks)
                if self.scheduler:
                    await tasks.start(self.scheduler.run)
                try:
                    yield
                except Exception:  # not a cancel, which leaves no time to drain
                    await self._stop()
                    raise
                await self._stop()
        finally:
            await self.host.close()

    async def _open_registry(self) -> Registry:
        if self.registry:
            return self.registry
        await self.runtime.first_write.wait()
        host = self.host
        service = service_of(host.config)
        registry = Registry(self.runtime, lambda: host.table.generation, self._plugins, service, self._renamed)
        await registry.vet(host.table.generation.all)
        self.registry = self.registry or registry
        return self.registry

    async def prepare_for_an_event(self) -> None:
        """A plugin's task may store one as soon as it is live, and no worker must route that by the old triggers."""
        mounts = self.host.table.generation
        if mounts is not self._prepared and self.role == "worker" and mounts.triggers:
            registry = await self._open_registry()
            if not registry.up_to_date:
                await registry.record()
        self._prepared = mounts
        if self._has_posted:
            await self.relay_own()

    async def _start_routing(self, tasks: TaskGroup) -> None:
        runtime = self.runtime
        registry = await self._open_registry()
        self._router = Router(runtime, registry)
        await tasks.start(obey, runtime, registry.heartbeat.id, self._obey)
        await registry.record(self._plugins_in_charge())
        await tasks.start(self._router.run)
        tasks.start_soon(registry.run)
        tasks.start_soon(keep_expiring, runtime)
        if registry.bridge:
            tasks.start_soon(registry.bridge.run)
        if runtime.app_database:
            from ._storage import _outbox, _receipts  # here and below, so that only those who use them load them

            tasks.start_soon(_outbox.keep_relaying, runtime)
            tasks.start_soon(_receipts.keep_sweeping, runtime)

    async def post(self, connection: Any, session: str | None, id: str | None, item: Event | Delivery) -> None:
        from ._storage import _outbox

        await _outbox.post(self.runtime, connection, session, id, item)
        self._has_posted = True

    async def relay(self) -> None:
        """Take in what apps' transactions have committed, without waiting for a worker to do so."""
        if self.runtime.app_database:
            from ._storage import _outbox

            await _outbox.relay(self.runtime)

    async def relay_own(self) -> None:
        """Keep what this kernel stores next from overtaking what it has committed through an app's connection."""
        if self._has_posted:
            await self.relay()

    def _plugins_in_charge(self) -> list[str]:
        """Those whose recorded triggers are gone if they lack them now.

        A config that is given in code, such as a script's `{"url": ...}`, may be only a part of the service's. So it
        says nothing of the installed plugins that it does not mention.
        """
        config = self.host.config
        if config.path or self.runtime.settings.group:
            return list(self.host.plugins)
        return [name for name, plugin in self.host.plugins.items() if plugin.definition.is_configured(config)]

    def _plugins(self) -> tuple[dict[str, str], dict[str, str]]:
        found = sorted(self.host.status(), key=lambda each: each.state in _CURRENT)  # it outranks an older version
        errors = {each.name: each.error[:_LONGEST_ERROR] for each in found if each.error}
        return {each.name: each.state for each in found}, errors

    async def _stop(self) -> None:
        await self.drain(self.runtime.settings.drain)
        if self.registry:
            with suppress(LedgerError):
                if self.registry.bridge:
                    await self.registry.bridge.finish()
                await self.registry.heartbeat.sign_off()

    async def drain(self, patience: float) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.lender.drain, patience)
            if self.scheduler:
                await self.scheduler.drain(patience)

    async def idle(self) -> None:
        if not self.registry or not self.scheduler:
            raise QuiesceError("only a worker can wait until it is idle")
        while True:
            released = self.scheduler.released.next
            if await self._has_no_work(self.scheduler):
                return
            await released.wait(POLL / 10)

    async def _has_no_work(self, scheduler: Scheduler) -> bool:
        """A turn can emit an event, and an event can start a turn, so both are checked twice."""
        await self.relay()
        routed_before = await self._router.caught_up()
        if routed_before is None or scheduler.busy:
            return False
        if await self.runtime.ledger.pending(scheduler.handlers()) or scheduler.busy:
            return False
        if self.runtime.app_database and await self.runtime.ledger.scan_page(Span(OUTBOX, limit=1)):
            return False
        return await self._router.caught_up() == routed_before

    def follow(self, session: str) -> None:
        if self.scheduler:
            self.scheduler.follow(session)

    async def change(
        self, load: list[_source.Source], unload: Iterable[str] = (), config: Config | None = None
    ) -> None:
        vet = self.registry.vet if self.registry else None
        unload = list(unload)
        if unload and self.registry:
            await self.registry.prepare_to_unload(unload)
        await self.host.change(load, unload, config, vet=vet)
        if self.registry:
            await self.registry.record([source.name for source in load])

    async def refresh(self, changed: Iterable[Path]) -> None:
        old = self.host.config
        config = self._config_now()
        if (config.url, kernel_keys(config).worker) != (old.url, kernel_keys(old).worker):
            logger.warning("changes to url and [worker] take effect at the next start")
        if kernel_keys(config).encryption != kernel_keys(old).encryption:
            logger.warning("changes to [encryption] take effect at the next start")
        change = self.roster.change_for(config, changed)
        await self.change(change.load, change.unload, config)
        self.roster.configured = change.wanted

    async def _obey(self, action: Action, name: str) -> None:
        self.roster.keep(await read_kept_orders(self.runtime.ledger))
        if action == "unload":
            if name in self.roster.kept and name not in self.roster.known():
                self.roster.available(name, self.host.config)  # it is unloaded already, unless the name is wrong
            else:
                await self.change([], [self.roster.loaded(name).name])
            return
        config = self._config_now()
        source = self.roster.loaded(name) if action == "reload" else self.roster.available(name, config)
        if config.data == self.host.config.data:
            await self.change([source])
        else:
            await self.change([source], config=config)

    def _config_now(self) -> Config:
        old = self.host.config
        if not old.path:
            return old
        if old.data and is_blank(old.path):
            logger.warning("%s is empty, so its previous version stays", old.path.name)
            return old
        return Config.load(old.path)


@asynccontextmanager
async def open_ports(config: Config, given: Driver | None) -> AsyncIterator[Driver]:
    """The driver that is given, or else the config's. With a key, it is wrapped."""
    async with AsyncExitStack() as stack:
        has_key = bool(encryption_key(config)) and not (given and given.encryption)
        if has_key:
            from ._storage._encryption import MasterKeys, encrypted

            masters = MasterKeys(config)  # first, so that a mistake in it makes no ledger
        driver = given or await stack.enter_async_context(connect(config))
        if has_key:
            driver = await stack.enter_async_context(encrypted(driver, masters, kernel_keys(config).encryption.publish))
        yield driver


def connect(config: Config) -> AbstractAsyncContextManager[Driver]:
    drivers = entry_points("quiesce.drivers")
    scheme, found, _ = config.url.partition("://")
    if not found or scheme not in drivers:
        raise config.error("", f"url must start with one of: {', '.join(f'{name}://' for name in drivers)}")
    opened: AbstractAsyncContextManager[Driver] = drivers[scheme].load()(config)
    return opened
