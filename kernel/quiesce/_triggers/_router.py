"""From the event log to inboxes, by the triggers that the ledger keeps."""

from typing import NamedTuple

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

_BATCH = 200
_BATCH_BYTES = 4 << 20


def deliver(batch: Batch, trigger: Trigger, event: Event, id: str, priority: int = 0) -> None:
    """Add an event to the inbox that a trigger names for it, or raise `InvalidInput`."""
    session, scope, reply = trigger.route(event)
    delivery = Delivery(id, event, trigger.handler, scope, trigger.name, trigger.options, reply=reply)
    delivery.priority = priority if trigger.priority is None else trigger.priority
    enqueue(batch, session, delivery)


def routed_id(event: Event, trigger: str) -> str:
    return derive_id(event.id, event.time, trigger)


class _LastCommit(NamedTuple):
    """What the router's own last commit left. It saves two reads, and the next commit checks that it still holds."""

    cursor: int
    cursor_version: int
    table: Table
    table_version: int


class Router:
    def __init__(self, runtime: Runtime, registry: Registry | None) -> None:
        """Without a `registry`, it is no worker's and has no triggers of its own."""
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._registry = registry
        self._last_commit: _LastCommit | None = None

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        accepted = Signal()
        async with self._runtime.bus.subscribe(ACCEPTED, accepted.fire):
            task_status.started()
            while True:
                notice = accepted.next
                try:
                    if await self._route():
                        await anyio.sleep(0)
                    else:
                        await notice.wait(self._runtime.poll)
                except Conflict:  # another worker is routing
                    await anyio.sleep(self._runtime.random.uniform(0, 0.05))
                except LedgerError as error:
                    logger.warning("cannot route events: %s", error)
                    await notice.wait(POLL)

    async def route_all(self) -> None:
        while await self._route():
            pass

    async def _cursor(self) -> tuple[int, int]:
        stored = await self._ledger.get(CURSOR)
        return int(stored.value or b"0"), stored.version

    async def caught_up(self) -> int | None:
        """The position routed up to, or None if events await routing."""
        bridge = self._registry and self._registry.bridge
        if bridge and not await bridge.caught_up():
            return None
        cursor, _ = await self._cursor()
        if await self._ledger.read(EVENTS, cursor, 1):
            return None
        return cursor

    async def _route(self) -> bool:
        """Route one batch of events. False if there was none."""
        last = self._last_commit
        self._last_commit = None
        if last:
            cursor = last.cursor
            cursor_version = last.cursor_version
        else:
            cursor, cursor_version = await self._cursor()
        records = await read_page(self._ledger, EVENTS, cursor)
        if not records:
            self._last_commit = last
            return False
        if self._registry and not self._registry.up_to_date:
            await self._registry.record()
            last = None
        if last:
            table = last.table
            table_version = last.table_version
        else:
            table, table_version = await read_triggers(self._ledger)

        # If a power cut loses it, the events are routed again, and their turns have done nothing that lasts.
        batch = Batch(expect_keys={CURSOR: cursor_version, TRIGGERS: table_version}, durable=False)
        problems = []
        size = 0
        for record in records:
            deliveries_before = len(batch.appends)
            problems += self._route_event(batch, decode_event(record.value), table)
            cursor = record.position
            batch.puts[CURSOR] = b"%d" % cursor
            size += len(record.value) * (len(batch.appends) - deliveries_before)
            if len(batch.appends) + len(batch.puts) >= _BATCH or size >= _BATCH_BYTES:
                break
        await self._runtime.commit(batch)
        if CURSOR in batch.versions:
            self._last_commit = _LastCommit(cursor, batch.versions[CURSOR], table, table_version)
        for problem in problems:
            logger.warning("%s", problem)
        return True

    def _route_event(self, batch: Batch, event: Event, table: Table) -> list[str]:
        """Add an event's deliveries to a batch. Returns what to log of those that became dead letters."""
        if isinstance(event, Unreadable):
            return [self._add_dead_letter(batch, Delivery(derive_id(event.id), event, ANY_WORKER), UNREADABLE)]
        problems = []
        for recorded in table.values():
            trigger = recorded.trigger
            if not trigger.matches(event.subject):
                continue
            id = routed_id(event, trigger.name)
            try:
                deliver(batch, trigger, event, id)
            except InvalidInput as error:
                delivery = Delivery(id, event, trigger.handler, trigger=trigger.name)
                problems.append(self._add_dead_letter(batch, delivery, str(error)))
        return problems

    def _add_dead_letter(self, batch: Batch, delivery: Delivery, error: str) -> str:
        batch.puts[DEAD + delivery.id] = _json.dumps(Dead(None, delivery, error, self._runtime.clock()))
        router = f'trigger "{delivery.trigger}"' if delivery.trigger else "the router"
        return f"{router} could not route an event, which is now dead letter {delivery.id}: {error}"
