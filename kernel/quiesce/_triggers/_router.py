"""From the event log to inboxes, by the triggers that the ledger keeps."""

import os
import socket
from collections.abc import Callable, Collection

import anyio
import msgspec
from anyio.abc import TaskStatus

from .._mounts._mount import Generation
from .._storage._ledger import Batch, Ledger
from .._storage._runtime import POLL, Runtime, Signal, derive_id, logger
from .._values import _json
from .._values._errors import Conflict, InvalidInput, LedgerError
from .._values._event import Event, check_subject
from .._values._records import ACCEPTED, CURSOR, DEAD, EVENTS, IDS, INBOX, PUBLISHED, TRIGGERS, WORKER, Dead, Delivery
from .._values._trigger import Trigger
from ._bridge import Bridge

_BATCH = 200
_EXPIRY_INTERVAL = 60.0
_decode_event = msgspec.json.Decoder(Event).decode


class Recorded(msgspec.Struct):
    """A trigger in the ledger. Only a worker of the same group, with the same plugin, takes it for removed."""

    trigger: Trigger
    group: str
    plugin: str


class Worker(msgspec.Struct, frozen=True):
    """A worker that is alive until `until`, unless it says so again."""

    id: str
    host: str
    pid: int
    handlers: list[str]
    triggers: list[str]
    until: float


async def read_triggers(ledger: Ledger) -> tuple[dict[str, Recorded], int]:
    stored = await ledger.get(TRIGGERS)
    return _json.decode(stored.value or b"{}", dict[str, Recorded]), stored.version


async def read_workers(ledger: Ledger) -> list[Worker]:
    return [_json.decode(stored.value or b"", Worker) for _, stored in await ledger.scan(WORKER)]


async def edit_triggers(ledger: Ledger, edit: Callable[[dict[str, Recorded]], dict[str, Recorded]]) -> None:
    while True:
        table, version = await read_triggers(ledger)
        if _json.canonical(edited := edit(table)) == _json.canonical(table):
            return
        try:
            await ledger.commit(Batch(expect_keys={TRIGGERS: version}, puts={TRIGGERS: _json.dumps(edited)}))
            return
        except Conflict:
            continue


def deliver(batch: Batch, trigger: Trigger, event: Event, id: str) -> None:
    """Add an event to the inbox that a trigger names for it, or raise `InvalidInput`."""
    session = _json.check_name(event.render(trigger.session) if trigger.session else trigger.name, "a session")
    scope = trigger.scope and _json.check_name(event.render(trigger.scope), "a scope")
    reply = trigger.reply and check_subject(event.render(trigger.reply))
    delivery = Delivery(id, event, trigger.handler, scope, trigger.name, trigger.options, reply=reply)
    batch.appends.append((INBOX + session, _json.dumps(delivery)))
    if (session, trigger.handler) not in batch.wakes:
        batch.wakes.append((session, trigger.handler))


class Router:
    def __init__(self, runtime: Runtime, generation: Callable[[], Generation], group: str) -> None:
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._generation = generation
        self._group = group
        self.id = runtime.new_id()
        self.bridge = runtime.outside and Bridge(runtime, runtime.outside, self._patterns)
        self._recorded: Generation | None = None
        self._own: dict[str, Recorded] = {}
        self._removed: set[str] = set()  # gone from this worker, but perhaps not yet from every other
        self._lock = anyio.Lock()
        self.work = Signal()
        self.routed = Signal()

    async def record(self, plugins: Collection[str] = ()) -> None:
        """Record this worker's triggers. Those that it had, or that one of `plugins` had, and lacks now are removed."""
        async with self._lock:
            generation = self._generation()
            own = {
                mount.name: Recorded(mount.service, self._group, mount.plugin)
                for mount in generation.all
                if isinstance(mount.service, Trigger)
            }
            table, _ = await read_triggers(self._ledger)
            self._removed |= {n for n, old in table.items() if old.group == self._group and old.plugin in plugins}
            self._removed = (self._removed | self._own.keys()) - own.keys()
            now, workers = self._runtime.clock(), await read_workers(self._ledger)
            claimed = {name for w in workers if w.id != self.id and w.until > now for name in w.triggers}
            gone, changed = self._removed - claimed, {n: new for n, new in own.items() if self._own.get(n) != new}
            if self.bridge and changed:  # so that whoever sees this worker listed can publish to it
                await self.bridge.listen([recorded.trigger.subject for recorded in changed.values()])
            await self._say_alive(generation, [worker.id for worker in workers if worker.until < now - 60])
            await edit_triggers(self._ledger, lambda t: {n: r for n, r in (own | t | changed).items() if n not in gone})
            self._removed, self._own, self._recorded = self._removed - gone, own, generation
            if self.bridge:
                await self.bridge.listen()

    async def _patterns(self) -> set[str]:
        return {recorded.trigger.subject for recorded in (await read_triggers(self._ledger))[0].values()}

    async def _say_alive(self, generation: Generation, dead: list[str]) -> None:
        until = self._runtime.clock() + self._runtime.settings.lease
        me = Worker(self.id, socket.gethostname(), os.getpid(), [*generation.handlers], [*generation.triggers], until)
        puts = {**{WORKER + id: None for id in dead}, WORKER + self.id: _json.dumps(me)}
        await self._ledger.commit(Batch(puts=puts, durable=False))

    async def sign_off(self) -> None:
        await self._ledger.commit(Batch(puts={WORKER + self.id: None}, durable=False))

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        interval = self._runtime.settings.lease / 3
        record_at, expire_at = anyio.current_time() + interval, anyio.current_time() + POLL
        async with self._runtime.bus.subscribe(ACCEPTED, self.work.fire):
            task_status.started()
            while True:
                work, more = self.work.next, False
                try:
                    if anyio.current_time() >= record_at:
                        record_at = anyio.current_time() + interval
                        await self.record()
                    if anyio.current_time() >= expire_at and not await self._expire():
                        expire_at = anyio.current_time() + min(_EXPIRY_INTERVAL, self._runtime.settings.retention)
                    more = await self._route()
                except Conflict:  # another worker is routing
                    await anyio.sleep(self._runtime.random.uniform(0, 0.05))
                    more = True
                except LedgerError as error:
                    logger.warning("cannot route events: %s", error)
                self.routed.fire()
                await (anyio.sleep(0) if more else work.wait(min(POLL, interval)))

    async def _cursor(self) -> tuple[int, int]:
        stored = await self._ledger.get(CURSOR)
        return int(stored.value or b"0"), stored.version

    async def caught_up(self) -> int | None:
        """The position routed up to, or None if events await routing."""
        if self.bridge and not await self.bridge.caught_up():
            return None
        cursor, _ = await self._cursor()
        return None if await self._ledger.read(EVENTS, cursor, 1) else cursor

    async def _route(self) -> bool:
        cursor, version = await self._cursor()
        if not (records := await self._ledger.read(EVENTS, cursor, _BATCH)):
            return False
        if self._recorded is not self._generation():
            await self.record()
        table, table_version = await read_triggers(self._ledger)
        batch = Batch(expect_keys={CURSOR: version, TRIGGERS: table_version})
        problems = []
        for record in records:
            event = _decode_event(record.value)
            for trigger in (entry.trigger for entry in table.values() if entry.trigger.matches(event.subject)):
                id = derive_id(event.id, event.time, trigger.name)
                try:
                    deliver(batch, trigger, event, id)
                except InvalidInput as error:
                    delivery = Delivery(id, event, trigger.handler, trigger=trigger.name)
                    batch.puts[DEAD + id] = _json.dumps(Dead(None, delivery, str(error), self._runtime.clock()))
                    problems.append((trigger.name, id, error))
            batch.puts[CURSOR] = b"%d" % record.position
            if len(batch.appends) + len(batch.puts) >= _BATCH:
                break
        await self._runtime.commit(batch)
        for problem in problems:
            logger.warning('trigger "%s" could not route an event, which is now dead letter %s: %s', *problem)
        return True

    async def _expire(self) -> bool:
        """Drop a batch of the routed events and dedupe ids that are past their retention. True if there were any."""
        oldest, (cursor, _) = self._runtime.clock() - self._runtime.settings.retention, await self._cursor()
        if self.bridge:
            cursor = min(cursor, int((await self._ledger.get(PUBLISHED)).value or 0))
        batch = Batch(durable=False)
        for log in (EVENTS, IDS):
            through = 0
            for record in await self._ledger.read(log, 0, _BATCH):
                if log == IDS:
                    time, key = _json.decode(record.value)
                    if time >= oldest:
                        break
                    if (seen := await self._ledger.get(key)).value and _json.decode(seen.value)[1] == time:
                        batch.expect_keys[key], batch.puts[key] = seen.version, None
                elif record.position > cursor or _decode_event(record.value).time >= oldest:
                    break
                through = record.position
            batch.trims += [(log, 0, through)] if through else []
        if batch.trims:
            await self._ledger.commit(batch)
        return bool(batch.trims)
