"""The triggers that the ledger keeps, and how a worker brings them into line with its own."""

from collections.abc import Callable, Collection

import anyio
import msgspec

from .._mounts._mount import Generation
from .._storage._ledger import Batch, Ledger
from .._storage._runtime import Runtime, logger
from .._values import _json
from .._values._errors import Conflict, LedgerError
from .._values._records import TRIGGERS
from .._values._trigger import Trigger
from ._bridge import Bridge
from ._workers import Heartbeat


class Recorded(msgspec.Struct):
    """A trigger in the ledger. Only a worker of the same group, with the same plugin, takes it for removed."""

    trigger: Trigger
    group: str
    plugin: str


Table = dict[str, Recorded]


async def read_triggers(ledger: Ledger) -> tuple[Table, int]:
    stored = await ledger.get(TRIGGERS)
    return _json.decode(stored.value or b"{}", Table), stored.version


async def edit_triggers(ledger: Ledger, edit: Callable[[Table], Table]) -> None:
    while True:
        table, version = await read_triggers(ledger)
        if _json.canonical(edited := edit(table)) == _json.canonical(table):
            return
        try:
            await ledger.commit(Batch(expect_keys={TRIGGERS: version}, puts={TRIGGERS: _json.dumps(edited)}))
            return
        except Conflict:
            continue


class Registry:
    def __init__(self, runtime: Runtime, mounts: Callable[[], Generation], group: str) -> None:
        self.heartbeat = Heartbeat(runtime)
        self.bridge = Bridge(runtime, runtime.outside, self._patterns) if runtime.outside else None
        self._runtime = runtime
        self._mounts = mounts
        self._group = group
        self._recorded: Generation | None = None
        self._own: Table = {}
        self._removed: set[str] = set()  # gone from this worker, but perhaps not yet from every other
        self._lock = anyio.Lock()

    @property
    def up_to_date(self) -> bool:
        return self._recorded is self._mounts()

    async def run(self) -> None:
        while True:
            await anyio.sleep(self._runtime.settings.lease / 3)
            try:
                await self.record()
            except LedgerError as error:
                logger.warning("cannot say that this worker is alive: %s", error)

    async def record(self, plugins: Collection[str] = ()) -> None:
        """Record this worker's triggers. Those that it had, or that one of `plugins` had, and lacks now are removed."""
        async with self._lock:
            mounts, ledger = self._mounts(), self._runtime.ledger
            triggers = [mount for mount in mounts.all if isinstance(mount.service, Trigger)]
            own = {mount.name: Recorded(mount.service, self._group, mount.plugin) for mount in triggers}
            changed = {name: new for name, new in own.items() if self._own.get(name) != new}
            table, _ = await read_triggers(ledger)
            had = {name for name, old in table.items() if old.group == self._group and old.plugin in plugins}
            self._removed = (self._removed | had | self._own.keys()) - own.keys()
            if self.bridge and changed:  # first, so that whoever sees this worker listed can publish to it
                await self.bridge.listen([recorded.trigger.subject for recorded in changed.values()])
            others = await self.heartbeat.beat(mounts)
            gone = self._removed - {name for worker in others for name in worker.triggers}
            await edit_triggers(ledger, lambda stored: _merge(stored, own, changed, gone))
            self._removed, self._own, self._recorded = self._removed - gone, own, mounts
            if self.bridge:
                await self.bridge.listen()

    async def _patterns(self) -> set[str]:
        return {recorded.trigger.subject for recorded in (await read_triggers(self._runtime.ledger))[0].values()}


def _merge(stored: Table, own: Table, changed: Table, gone: set[str]) -> Table:
    """In a rolling deploy the last change wins, and an older worker does not put its version back."""
    table = dict(own)  # one that the ledger lacks is recorded again
    table.update(stored)  # another worker's version stands,
    table.update(changed)  # unless this worker's has only just changed
    return {name: recorded for name, recorded in table.items() if name not in gone}
