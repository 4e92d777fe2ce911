"""What the simulator needs of a ledger and of the plugins that only the kernel's own names can give."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from .. import Kernel
from .._kernel import core_of
from .._loader import _source
from .._loader._definition import Definition
from .._values._records import INBOX, SESSION, STATE, Progress
from ..drivers import Batch
from ._audit import records_in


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
    """The sessions that are due, in the order in which a worker with one slot would take them. They stay leased."""
    ledger = core_of(kernel).runtime.ledger
    order = []
    while leases := await ledger.take(["", *handlers], 1, 3600):
        order.append(leases[0].session)
    return order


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
