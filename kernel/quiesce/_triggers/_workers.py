"""Each worker says in the ledger that it is alive, and what it can run."""

import os
import socket
from collections.abc import Callable, Iterable

import msgspec

from .._mounts._mount import Generation, Mount
from .._storage._ledger import Batch, Ledger
from .._storage._runtime import Runtime
from .._values import _json
from .._values._records import WORKER

_FORGOTTEN_AFTER = 60.0
_MOST_MOUNTS = 2000
_GREATEST_SKEW = 600.0  # a record from further ahead was written before the clock was set back


class Worker(msgspec.Struct, frozen=True):
    """A worker that is alive until `until`, unless it says so again."""

    id: str
    host: str
    pid: int
    handlers: list[str]
    triggers: list[str]
    until: float
    plugins: dict[str, str] = {}  # the state of each
    errors: dict[str, str] = {}  # by plugin
    key_ids: list[str] = []  # of the keys that it has in [encryption]
    mounts: dict[str, dict[str, list[str]]] = {}  # their names, by plugin and contract
    unlisted: int = 0  # mounts that those leave out, since each heartbeat carries them


Plugins = Callable[[], tuple[dict[str, str], dict[str, str]]]  # gives those two fields


def is_alive(worker: Worker, runtime: Runtime, grace: float = 0.0) -> bool:
    return -grace < worker.until - runtime.clock() < runtime.settings.lease + _GREATEST_SKEW


async def read_workers(ledger: Ledger) -> list[Worker]:
    return [_json.decode(stored.value or b"", Worker) for _, stored in await ledger.scan(WORKER)]


def _names_of(mounts: Iterable[Mount]) -> dict[str, dict[str, list[str]]]:
    found: dict[str, dict[str, list[str]]] = {}
    for mount in mounts:
        contract = mount.contract.rpartition(".")[2]
        found.setdefault(mount.plugin, {}).setdefault(contract, []).append(mount.name)
    return found


class Heartbeat:
    def __init__(self, runtime: Runtime, plugins: Plugins) -> None:
        self.id = runtime.new_id()
        self._plugins = plugins
        self._runtime = runtime

    async def beat(self, mounts: Generation) -> list[Worker]:
        """Returns the other workers that are alive."""
        runtime = self._runtime
        others = [worker for worker in await read_workers(runtime.ledger) if worker.id != self.id]
        await self.repeat(mounts, [worker.id for worker in others if not is_alive(worker, runtime, _FORGOTTEN_AFTER)])
        return [worker for worker in others if is_alive(worker, runtime)]

    async def repeat(self, mounts: Generation, forgotten: Iterable[str] = ()) -> None:
        until = self._runtime.clock() + self._runtime.settings.lease
        states, errors = self._plugins()
        own = [mount for mount in mounts.all if mount.plugin]
        me = Worker(
            id=self.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            handlers=list(mounts.handlers),
            triggers=list(mounts.triggers),
            until=until,
            plugins=states,
            errors=errors,
            key_ids=list(self._runtime.encryption.masters.now()) if self._runtime.encryption else [],
            mounts=_names_of(own[:_MOST_MOUNTS]),
            unlisted=len(own[_MOST_MOUNTS:]),
        )
        gone = {WORKER + id: None for id in forgotten}
        await self._runtime.ledger.commit(Batch(puts={**gone, WORKER + self.id: _json.dumps(me)}, durable=False))

    async def sign_off(self) -> None:
        await self._runtime.ledger.commit(Batch(puts={WORKER + self.id: None}, durable=False))
