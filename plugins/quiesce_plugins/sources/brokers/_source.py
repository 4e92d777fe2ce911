"""Reading one source.

One worker at a time reads it, which keeps its order. Who that is, and how far it has come, is one key in the ledger.
Each batch of events swaps that key, so a worker that has stalled and been replaced can store nothing.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.lowlevel
import msgspec

from quiesce import InvalidInput, Kernel, LedgerError, Plugin, Transaction, admin
from quiesce.contracts.sources import Broker, BrokerMessage, Endpoint, Reader
from quiesce.lowlevel import Arrival, admit, background, digest, segment

from ._arrivals import arrival_of, unreadable
from ._order import Held, hold, release
from ._settings import SourceSection
from ._trouble import describe

_BATCH = 500
_BATCH_BYTES = 4 << 20  # of messages in one commit
_STANDBY_POLL = 1.0
_LOOK_EVERY = 5.0  # at the lag, and at whether this worker is still the reader
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0
_PATIENCE = 30.0  # for any one request to the broker
_GRACE = 2.0
_TELL_EVERY = 300.0  # that reading has stopped at the bound

logger = logging.getLogger("quiesce")


class _Progress(msgspec.Struct, frozen=True):
    worker: str | None = None  # that reads it
    term: str = ""  # new each time that one begins to
    batches: int = 0
    topic: str = ""  # that the positions are of
    positions: dict[str, str] = {}
    held: list[Held] = []  # until they are in order
    earlier: dict[str, dict[str, str]] = {}  # the positions in its earlier topics, to which a rollback may return


class Source:
    def __init__(
        self, plugin: Plugin, kernel: Kernel, section: SourceSection, broker: Broker, locate: Callable[[], Endpoint]
    ):
        self._plugin = plugin
        self._kernel = kernel
        self._section = section
        self._broker = broker
        self._locate = locate
        self._endpoint = locate()
        self._key = f"broker-sources/{segment(section.label)}"
        self._part = f'the source "{section.label}"'
        self._progress = _Progress()
        self._lag: int | None = None
        self._pause = _FIRST_PAUSE
        self._listened = 0.0  # seconds spent fetching, in this term
        self._told_at = -math.inf
        self._has_looked_for_triggers = False

    async def lag(self) -> int | None:
        return self._lag

    async def run(self) -> None:
        while True:
            try:
                await self._read_if_nobody_does()
            except Exception as error:
                await self._plugin.report(self._part, describe(error, self._endpoint))
                await anyio.sleep(self._pause)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _read_if_nobody_does(self) -> None:
        if self._kernel.worker_id is None:  # it is starting or draining
            await anyio.sleep(_FIRST_PAUSE)
            return
        if not await self._kernel.transact(self._become_reader):
            await self._plugin.report(self._part, None)
            await anyio.sleep(_STANDBY_POLL)
            return
        try:
            self._endpoint = self._locate()  # its password may have been rotated
            endpoint = msgspec.structs.replace(self._endpoint, earlier_topics=tuple(self._progress.earlier))
            async with self._broker.reader(endpoint, self._progress.positions) as reader:
                await self._read(reader)
        finally:
            self._lag = None
            with anyio.move_on_after(1, shield=True), suppress(LedgerError):
                await self._kernel.transact(self._step_down)

    async def _warn_if_unheard(self) -> None:
        subject = self._section.subject
        if self._has_looked_for_triggers or "{" in subject:
            return
        if not any(trigger.matches(subject) for trigger in await admin.triggers(self._kernel)):
            logger.warning('%s takes messages from its broker, and no trigger hears "%s"', self._part, subject)
        self._has_looked_for_triggers = True

    async def _become_reader(self, state: Transaction) -> bool:
        me = self._kernel.worker_id
        stored = await state.get(self._key, _Progress(), type=_Progress)
        if stored.worker not in (None, me):
            workers = await admin.workers(self._kernel)
            if any(each.id == stored.worker and self._plugin.name in each.plugins for each in workers):
                return False
        topic = self._endpoint.topic
        earlier = dict(stored.earlier)
        if stored.topic:
            earlier[stored.topic] = stored.positions
        positions = earlier.pop(topic, {})
        term = digest(f"{stored.term} {me} {self._kernel.clock()}".encode())
        held = [msgspec.structs.replace(each, since=0.0) for each in stored.held]
        self._listened = 0.0
        self._progress = _Progress(worker=me, term=term, topic=topic, positions=positions, held=held, earlier=earlier)
        state.put(self._key, self._progress)
        return True

    async def _step_down(self, state: Transaction) -> None:
        stored = await state.get(self._key, _Progress(), type=_Progress)
        if stored.term == self._progress.term:
            state.put(self._key, msgspec.structs.replace(stored, worker=None))

    async def _read(self, reader: Reader) -> None:
        """Until another worker has become the reader, or this one drains."""
        room = 0
        look_at = 0.0
        while self._kernel.worker_id:
            if anyio.current_time() >= look_at:
                if await self._kernel.get(self._key, type=_Progress) != self._progress:
                    return
                with anyio.fail_after(_PATIENCE):
                    self._lag = await reader.lag()
                look_at = anyio.current_time() + _LOOK_EVERY
            room = room or await self._room()
            if not room:
                await self._plugin.report(self._part, None)  # the broker has answered, and no fetch will say so
                continue
            began = anyio.current_time()
            with anyio.fail_after(_PATIENCE):
                messages = await reader.fetch(min(room, _BATCH))
            self._listened += anyio.current_time() - began
            if not await self._take_in(reader, messages):
                return
            if messages:
                room = max(room - len(messages), 0)
                await self._warn_if_unheard()
            self._pause = _FIRST_PAUSE
            await self._plugin.report(self._part, None)

    async def _take_in(self, reader: Reader, messages: Sequence[BrokerMessage]) -> bool:
        """False if another worker has become the reader."""
        if not messages:
            return await self._store(messages)  # those that were held may be due
        async with _with_time_to_finish():  # or a reload or a stop would repeat the messages that have no id
            for part in _in_parts(messages):
                if not await self._store(part):
                    return False
            with anyio.fail_after(_PATIENCE):
                await reader.acknowledge(messages)
        return True

    async def _room(self) -> int:
        """How many messages may come in before the backlog is counted again. If none, it rests first."""
        began = anyio.current_time()
        bound = self._section.backlog
        room = bound - await admin.ready_turns(self._kernel, most=bound)
        if room >= bound / 4:  # or it would count again after every few messages
            return room
        if began >= self._told_at + _TELL_EVERY:
            self._told_at = began
            logger.info("%s waits, since %d events and turns lack a worker", self._part, bound - room)
        await anyio.sleep(max(4 * (anyio.current_time() - began), 0.05))
        return 0

    async def _store(self, messages: Sequence[BrokerMessage]) -> bool:
        before = self._progress
        now = self._kernel.clock()
        arrivals = []
        positions = dict(before.positions)
        for number, message in enumerate(messages):
            fallback_id = "" if message.id else digest(f"{before.term} {before.batches} {number}".encode())
            arrivals.append(arrival_of(message, self._section, now, fallback_id))
            if message.position:
                partition, position = message.position
                positions[partition] = position
        arrivals, held = self._put_in_order(arrivals)
        if not (messages or arrivals):
            return True
        self._progress = msgspec.structs.replace(before, batches=before.batches + 1, positions=positions, held=held)
        return await admit(self._kernel, arrivals, key=self._key, held=before, becomes=self._progress)

    def _put_in_order(self, arrivals: list[Arrival]) -> tuple[list[Arrival], list[Held]]:
        """Those to store now, and those to hold."""
        section = self._section
        held = [*self._progress.held]
        if not section.order:
            left_over, _ = release(held, math.inf)  # from when it had one
            return left_over + arrivals, []
        dead = []
        for arrival in arrivals:
            if arrival.problem:
                dead.append(arrival)
                continue
            try:
                held.append(hold(arrival, section, self._listened))
            except InvalidInput as error:
                dead.append(unreadable(arrival, section, error))
        due, held = release(held, self._listened - section.order_wait)
        return dead + due, held


@asynccontextmanager
async def _with_time_to_finish() -> AsyncIterator[None]:
    """A cancel reaches the block only after `_GRACE`."""
    block = anyio.CancelScope(shield=True)

    async def pass_on_a_cancel() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            block.deadline = anyio.current_time() + _GRACE

    async with background() as tasks:
        tasks.start_soon(pass_on_a_cancel)
        with block:
            yield
    await anyio.lowlevel.checkpoint_if_cancelled()


def _in_parts(messages: Sequence[BrokerMessage]) -> Iterator[Sequence[BrokerMessage]]:
    """Each small enough for one commit."""
    start = 0
    size = 0
    for index, message in enumerate(messages):
        size += len(message.payload)
        if size > _BATCH_BYTES and index > start:
            yield messages[start:index]
            start = index
            size = len(message.payload)
    yield messages[start:]
