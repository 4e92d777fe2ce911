"""From the event log to inboxes, by the triggers that the ledger keeps."""

import anyio
from anyio.abc import TaskStatus

from .._storage._ledger import Batch, enqueue, read_page
from .._storage._runtime import Runtime, derive_id, logger
from .._storage._waking import POLL, Signal
from .._values import _json
from .._values._decoding import UNREADABLE, Unreadable, decode_event
from .._values._errors import Conflict, InvalidInput, LedgerError
from .._values._event import Event
from .._values._records import ACCEPTED, ANY_WORKER, CURSOR, DEAD, EVENTS, TRIGGERS, Dead, Delivery
from .._values._trigger import Trigger
from ._registry import Registry, Table, read_triggers

_BATCH, _BATCH_BYTES = 200, 4 << 20


def deliver(batch: Batch, trigger: Trigger, event: Event, id: str, priority: int = 0) -> None:
    """Add an event to the inbox that a trigger names for it, or raise `InvalidInput`."""
    session, scope, reply = trigger.route(event)
    delivery = Delivery(id, event, trigger.handler, scope, trigger.name, trigger.options, reply=reply)
    delivery.priority = priority if trigger.priority is None else trigger.priority
    enqueue(batch, session, delivery)


def routed_id(event: Event, trigger: str) -> str:
    return derive_id(event.id, event.time, trigger)


class Router:
    def __init__(self, runtime: Runtime, registry: Registry) -> None:
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._registry = registry
        self._known: tuple[int, int, Table, int] | None = None  # as its own last commit left them; the next checks them

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        accepted = Signal()
        async with self._runtime.bus.subscribe(ACCEPTED, accepted.fire):
            task_status.started()
            while True:
                notice = accepted.next
                try:
                    await (anyio.sleep(0) if await self._route() else notice.wait(self._runtime.poll))
                except Conflict:  # another worker is routing
                    await anyio.sleep(self._runtime.random.uniform(0, 0.05))
                except LedgerError as error:
                    logger.warning("cannot route events: %s", error)
                    await notice.wait(POLL)

    async def _cursor(self) -> tuple[int, int]:
        stored = await self._ledger.get(CURSOR)
        return int(stored.value or b"0"), stored.version

    async def caught_up(self) -> int | None:
        """The position routed up to, or None if events await routing."""
        if (bridge := self._registry.bridge) and not await bridge.caught_up():
            return None
        cursor, _ = await self._cursor()
        return None if await self._ledger.read(EVENTS, cursor, 1) else cursor

    async def _route(self) -> bool:
        known, self._known = self._known, None
        cursor, version = known[:2] if known else await self._cursor()
        if not (records := await read_page(self._ledger, EVENTS, cursor)):
            self._known = known
            return False
        if not self._registry.up_to_date:
            await self._registry.record()
            known = None
        table, table_version = known[2:] if known else await read_triggers(self._ledger)
        batch = Batch(expect_keys={CURSOR: version, TRIGGERS: table_version})
        problems, size = [], 0
        for record in records:
            event, before = decode_event(record.value), len(batch.appends)
            if isinstance(event, Unreadable):
                problems.append(self._bury(batch, Delivery(derive_id(event.id), event, ANY_WORKER), UNREADABLE))
            else:
                for trigger in (entry.trigger for entry in table.values() if entry.trigger.matches(event.subject)):
                    id = routed_id(event, trigger.name)
                    try:
                        deliver(batch, trigger, event, id)
                    except InvalidInput as error:
                        delivery = Delivery(id, event, trigger.handler, trigger=trigger.name)
                        problems.append(self._bury(batch, delivery, str(error)))
            batch.puts[CURSOR] = b"%d" % record.position
            size += len(record.value) * (len(batch.appends) - before)
            if len(batch.appends) + len(batch.puts) >= _BATCH or size >= _BATCH_BYTES:
                break
        await self._runtime.commit(batch)
        if CURSOR in batch.versions:
            self._known = int(batch.puts[CURSOR] or 0), batch.versions[CURSOR], table, table_version
        for problem in problems:
            logger.warning("%s", problem)
        return True

    def _bury(self, batch: Batch, delivery: Delivery, error: str) -> str:
        batch.puts[DEAD + delivery.id] = _json.dumps(Dead(None, delivery, error, self._runtime.clock()))
        router = f'trigger "{delivery.trigger}"' if delivery.trigger else "the router"
        return f"{router} could not route an event, which is now dead letter {delivery.id}: {error}"
