"""What the simulator needs of a ledger and of the plugins that only the kernel's own names can give."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import cache

from .. import Config, Kernel
from .._core import open_ports
from .._kernel import core_of
from .._loader import _source
from .._loader._definition import Definition
from .._loader._elsewhere import sources_elsewhere
from .._mounts._hooks import Hook
from .._mounts._mount import contract_of
from .._values._decoding import decode_delivery
from .._values._records import INBOX, OUTBOX, POSTED, SESSION, STATE, Delivery, Progress
from ..drivers import Batch, Driver
from ._audit import records_in
from ._far_away import moved_far_away

IN_PROCESS = "it ran in this process, so its `env`, its caps and its use of `Kernel` were not tried as in its own"


async def places_holding(kernel: Kernel, word: bytes) -> tuple[list[str], list[str], list[str]]:
    """The sessions, the keys of the state, and the other logs and keys, in whose names or contents a word is."""
    ledger = core_of(kernel).runtime.ledger
    sessions = []
    keys = []
    others = []
    for key, stored in await ledger.scan(""):
        if word in key.encode() or word in (stored.value or b""):
            if key.startswith(STATE):
                keys.append(key.removeprefix(STATE))
            else:
                others.append(key)
    for log in await ledger.logs(""):
        if word in log.encode() or any(word in record.value for record in await ledger.read(log)):
            if log.startswith((SESSION, INBOX)):
                sessions.append(log.partition("/")[2])
            else:
                others.append(log)
    return sessions, keys, others


async def order_of_service(kernel: Kernel, handlers: Sequence[str]) -> list[str]:
    """The sessions that are due, in the order in which a worker would take them. They stay leased.

    It has so many slots that no scope reaches its share, which would hold that scope's sessions back.
    """
    leases = await core_of(kernel).runtime.ledger.take(["", *handlers], 100_000, 3600)
    return [lease.session for lease in leases]


async def commit_as_an_app(kernel: Kernel, posted: Mapping[int, bytes], *, gives_notice: bool) -> None:
    """What the commit of an app's transaction leaves in the ledger, by the order in which it was posted."""
    runtime = core_of(kernel).runtime
    await runtime.ledger.commit(Batch(puts={f"{OUTBOX}{number:019}": value for number, value in posted.items()}))
    if gives_notice:
        runtime.bus.publish(POSTED, b"")


def deliveries_in(batch: Batch) -> list[Delivery]:
    return [decode_delivery(value) for log, value in batch.appends if log.startswith(INBOX)]


def deletes_a_key(batch: Batch) -> bool:
    return any(value is None and key.startswith(STATE) for key, value in batch.puts.items())


def sessions_emptied_by(batch: Batch) -> list[str]:
    if not batch.trims:
        return []
    return [session for session, record in records_in(batch) if isinstance(record, Progress) and not record.turn]


@cache
def installed_plugins() -> dict[str, str]:
    """The module of each, by name."""
    return {source.name: source.module for source in _source.installed()}


def sections_of(plugin: str) -> list[str]:
    """The sections of the config that an installed plugin claims."""
    [source] = [each for each in _source.installed() if each.name == plugin]
    return Definition(source).sections


def provided_contracts(sources: Sequence[_source.Source]) -> list[str]:
    """Of the services that these plugins would open. They are imported, and not started."""
    contracts: list[str] = []
    for source in sources:
        with suppress(Exception):  # a worker then says why it cannot be loaded
            definition = Definition(source)
            contracts += definition.provides.values()
            definition.imported.undo()
    return contracts


def brought_in(config: Config, only: _source.Source | None = None) -> tuple[Config, list[_source.Source]]:
    """A config without the plugins that it runs in other processes, and those plugins, to be loaded in this one."""
    data = dict(config.data)
    sources = []
    for source, in_process in sources_elsewhere(config):
        if only and (only.path, only.module) != (in_process.path, in_process.module):
            continue
        tables = data[source.loader] = dict(data[source.loader])
        if tables.pop(source.name).get("requires") is not None:
            fix = "Check it from an environment that has them and quiesce, with a config that lists it under `plugins`."
            raise config.error(
                f"{source.loader}.{source.name}", f"has libraries of its own, so it cannot load here. {fix}"
            )
        if not in_process.path and in_process.name in installed_plugins():
            data["disabled"] = [*data.get("disabled", ()), in_process.name]
        sources.append(replace(in_process, name=source.name, wrap=moved_far_away))
    return Config(data, path=config.path), sources


def hooks_of(kernel: Kernel, plugin: str) -> list[Hook]:
    return core_of(kernel).host.plugins[plugin].hooks


def shared_services(kernel: Kernel, plugin: str, *, may_need: Sequence[type], may_provide: Sequence[type]) -> list[str]:
    """The contracts of the services that a plugin gets from outside itself, or gives to another."""
    plugins = core_of(kernel).host.plugins
    needs = {
        name: {need.contract for signature in each.signatures.values() for need in signature.needs}
        for name, each in plugins.items()
    }
    own = set(plugins[plugin].definition.contracts())
    got = (needs.pop(plugin) - own) & {mount.contract for mount in kernel.mounts.all}
    given = own.intersection(contract for needed in needs.values() for contract in needed)
    return sorted(got.difference(map(contract_of, may_need)) | given.difference(map(contract_of, may_provide)))


@asynccontextmanager
async def with_a_key(opening: AbstractAsyncContextManager[Driver], config: Config) -> AsyncIterator[Driver]:
    """A store as a kernel with this `[encryption]` would use it."""
    async with opening as driver, open_ports(config, driver) as wrapped:
        yield wrapped
