"""The triggers that the ledger keeps, and how a worker brings them into line with its own."""

from collections.abc import Callable, Collection, Iterable

import anyio
import msgspec

from .._mounts._mount import Generation, Mount
from .._mounts._templates import check_mounted_templates
from .._mounts._tool import Handler
from .._storage._inbox import waiting_sessions
from .._storage._ledger import Batch, Ledger
from .._storage._runtime import Reminder, Runtime, logger
from .._values import _json
from .._values._errors import Conflict, LedgerError, PluginError
from .._values._records import TRIGGERS
from .._values._trigger import Trigger
from ._bridge import Bridge
from ._service import Service
from ._workers import Heartbeat, Plugins

_GONE = 'trigger "%s" is gone from its plugin, so its events on "%s" no longer reach the handler "%s"'
_LEFT_WAITING = (
    'these sessions wait in "%s", and cannot go on without its plugin: %s. Its triggers stay, so new events queue. '
    "Load it again, or run `quiesce cancel SESSION` and `quiesce triggers forget NAME`."
)
_PERHAPS_GONE = (
    'trigger "%s" is not in this worker, and stays: it came from another copy of %s, which may be another service. '
    "If it is gone for good, run `quiesce triggers forget '%s'`. Give one service's releases the same worker.group."
)


class Recorded(msgspec.Struct, omit_defaults=True):
    """A trigger in the ledger. Only a worker of the same service, with the same plugin, takes it for removed."""

    trigger: Trigger
    group: str
    plugin: str
    former: list[str] = []  # the names that its function has had, which inboxes and waits may still hold
    copy: str = ""  # with `group`, its `Service`


Table = dict[str, Recorded]


async def read_triggers(ledger: Ledger) -> tuple[Table, int]:
    stored = await ledger.get(TRIGGERS)
    return _json.decode(stored.value or b"{}", Table), stored.version


async def edit_triggers(ledger: Ledger, edit: Callable[[Table], Table]) -> Table:
    while True:
        table, version = await read_triggers(ledger)
        edited = edit(table)
        if _json.canonical(edited) == _json.canonical(table):
            return edited
        try:
            await ledger.commit(Batch(expect_keys={TRIGGERS: version}, puts={TRIGGERS: _json.dumps(edited)}))
            return edited
        except Conflict:
            continue


class Registry:
    def __init__(
        self,
        runtime: Runtime,
        mounts: Callable[[], Generation],
        plugins: Plugins,
        service: Service,
        renamed: dict[str, str],
    ) -> None:
        self._renamed = renamed  # kept up to date for the scheduler: each former handler's present name
        self.heartbeat = Heartbeat(runtime, plugins)
        self.bridge = Bridge(runtime, runtime.outside, self._patterns) if runtime.outside else None
        self._runtime = runtime
        self._mounts = mounts
        self._service = service
        self._recorded: Generation | None = None
        self._own: Table = {}
        self._removed: set[str] = set()  # gone from this worker, but perhaps not yet from every other
        self._spared: set[str] = set()  # they stay in the ledger, though their plugin is being unloaded
        self._lock = anyio.Lock()
        self._reminder = Reminder()

    @property
    def up_to_date(self) -> bool:
        return self._recorded is self._mounts()

    async def run(self) -> None:
        while True:
            await anyio.sleep(self._runtime.settings.lease / 3)
            try:
                if self.up_to_date and not self._removed and not self._reminder.is_due(self._runtime):
                    await self.heartbeat.repeat(self._mounts())
                    continue
                with self._reminder.reading(self._runtime):
                    await self.record()
            except LedgerError as error:
                logger.warning("cannot say that this worker is alive: %s", error)

    async def vet(self, mounts: Collection[Mount]) -> None:
        """Refuse a trigger that does not fit its handler, or would miss messages from the broker's other clients."""
        own = {mount.name: mount.service for mount in mounts if isinstance(mount.service, Trigger)}
        check_mounted_templates(mounts)
        if not self._runtime.outside or not own:
            return
        table, _ = await read_triggers(self._runtime.ledger)
        triggers = {name: recorded.trigger for name, recorded in table.items()} | own
        unheard = await self._runtime.outside.unheard(_patterns_of(triggers.values()))
        for trigger in own.values():
            if trigger.subject in unheard and not trigger.internal:
                raise PluginError(
                    f'trigger "{trigger.name}" would miss what other clients publish on "{trigger.subject}": '
                    f"{unheard[trigger.subject]} If it is only for this deployment's own events, mark it with "
                    "internal=True in @on, or internal = true in [[triggers]]."
                )

    async def prepare_to_unload(self, plugins: Collection[str]) -> None:
        """A turn that waits would miss the events that follow it, if its trigger went with its plugin."""
        leaving = [mount for mount in self._mounts().all if mount.plugin in plugins]
        handlers = {mount.name for mount in leaving if isinstance(mount.service, Handler)}
        waiting = await waiting_sessions(self._runtime, handlers) if handlers else {}
        for handler, sessions in waiting.items():
            logger.warning(_LEFT_WAITING, handler, ", ".join(sessions))
        triggers = [mount.service for mount in leaving if isinstance(mount.service, Trigger)]
        self._spared |= {trigger.name for trigger in triggers if trigger.handler in waiting}

    async def record(self, plugins: Collection[str] = ()) -> None:
        """Record this worker's triggers. Those that it had, or that one of `plugins` had, and lacks now are removed."""
        async with self._lock:
            mounts = self._mounts()
            ledger = self._runtime.ledger
            group, copy = self._service
            triggers = [mount for mount in mounts.all if isinstance(mount.service, Trigger)]
            own = {mount.name: Recorded(mount.service, group, mount.plugin, copy=copy) for mount in triggers}
            changed = {name: new for name, new in own.items() if self._own.get(name) != new}

            table, _ = await read_triggers(ledger)
            of_this_group = {name for name, old in table.items() if old.group == group and old.plugin in plugins}
            of_this_copy = {name for name in of_this_group if table[name].copy == copy}
            self._removed = (self._removed | of_this_copy | self._own.keys()) - own.keys() - self._spared
            self._spared &= own.keys()
            if self.bridge and changed:  # first, so that whoever sees this worker listed can publish to it
                await self.bridge.listen(_patterns_of(recorded.trigger for recorded in changed.values()))

            # A trigger stays for as long as any live worker has it.
            others = await self.heartbeat.beat(mounts)
            in_use = {name for worker in others for name in worker.triggers}
            gone = self._removed - in_use
            for name in sorted(of_this_group - of_this_copy - in_use - own.keys()):
                logger.warning(_PERHAPS_GONE, name, group, name)
            merged = await edit_triggers(ledger, lambda stored: _merge(stored, own, changed, gone))
            for name in gone & table.keys():
                old = table[name].trigger
                logger.warning(_GONE, old.name, old.subject, old.handler)

            for recorded in merged.values():
                self._renamed.update(dict.fromkeys(recorded.former, recorded.trigger.handler))
            self._removed -= gone
            self._own = own
            self._recorded = mounts
            if self.bridge:
                await self.bridge.listen()

    async def _patterns(self) -> set[str]:
        table, _ = await read_triggers(self._runtime.ledger)
        return _patterns_of(recorded.trigger for recorded in table.values())


def _patterns_of(triggers: Iterable[Trigger]) -> set[str]:
    """The subjects on which they want other clients' messages."""
    return {trigger.subject for trigger in triggers if not trigger.internal}


def _merge(stored: Table, own: Table, changed: Table, gone: set[str]) -> Table:
    """In a rolling deploy the last change wins, and an older worker does not put its version back."""
    table = dict(own)  # one that the ledger lacks is recorded again
    table.update(stored)  # another worker's version stands,
    for name, new in changed.items():  # unless this worker's has only just changed
        old = stored.get(name, new)
        names = {*old.former, old.trigger.handler} - {new.trigger.handler}
        former = sorted(handler for handler in names if handler.startswith(f"{new.plugin}."))
        table[name] = msgspec.structs.replace(new, former=former)
    return {name: recorded for name, recorded in table.items() if name not in gone}
