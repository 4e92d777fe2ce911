"""Group commit. A batch costs the server as much as a hundred of its messages, so all that is ready shares one.

A write that finds none on its way leaves at once. When a batch is refused, the server does not say for whom, so the
guards are read: the writes that are out of date fail, and the rest go again.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from random import uniform
from typing import NamedTuple

import anyio

from ..._values._errors import Conflict, InvalidInput, LedgerError
from .. import Stored
from ._gate import Gate
from ._group import Group, Write, carrying, guarded
from ._stream import Mismatch, Refused, Stream
from ._sweeper import Sweeper

_HEADWAY = 0.008  # after this long, a batch on its way no longer holds back the next,
_ABREAST = 4  # unless this many are on their way
_PATIENCE = 0.2  # after this long, it holds back nothing
_CHEAPER_APART = 8  # up to this many plain publishes cost less than a batch
_LOSSES_IN_COMPANY = 2  # then a write goes alone, where only its own guards can fail it
_MOST_LOSSES = 8  # then the kernel has the rivals give way
_SUSPECT_FOR = 5.0
_REMEMBERED_BYTES = 8 << 20
_CLOSED = "the ledger was closed"
_CHANGED = "something that the commit read has changed"


class _Flight(NamedTuple):
    group: Group
    left: float


class _Remembered:
    """What this process last saw in the keys that it updates. It may be out of date, and the swap then says so."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = 0

    def get(self, subject: str) -> Stored | None:
        return self._stored.get(subject)

    def put(self, subject: str, stored: Stored) -> None:
        self._forget(subject)
        self._stored[subject] = stored
        self._bytes += 300 + len(stored.value or b"")
        while self._bytes > _REMEMBERED_BYTES:
            self._forget(next(iter(self._stored)))

    def clear(self) -> None:
        self._stored = OrderedDict()
        self._bytes = 0

    def _forget(self, subject: str) -> None:
        old = self._stored.pop(subject, None)
        if old:
            self._bytes -= 300 + len(old.value or b"")


class Writer:
    def __init__(
        self, stream: Stream, gate: Gate, sweeper: Sweeper, carrier: str, read: Callable[[str], Awaitable[Stored]]
    ) -> None:
        self.remembered = _Remembered()
        self._stream = stream
        self._gate = gate
        self._sweeper = sweeper
        self._carrier = carrier
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._ready: list[Write] = []
        self._flights: dict[asyncio.Task[None], _Flight] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._suspects: dict[str, float] = {}  # subjects and rivalries that have lost of late, and until when

    async def write(self, write: Write) -> dict[str, int]:
        """Returns the last sequence that it stored on each subject, or raises `Conflict`."""
        self._ready.append(write)
        self._depart_soon()
        return await write.done

    async def aclose(self) -> None:
        _end(self._ready, LedgerError(_CLOSED))
        for task in self._flights:
            task.cancel()
        with anyio.move_on_after(1, shield=True):
            await asyncio.gather(*self._flights, return_exceptions=True)

    def _depart_soon(self) -> None:
        """Not before the end of this step of the loop, so that whatever else is ready goes too."""
        if not self._ready:
            return
        at = self._loop.time()
        left = sorted(flight.left for flight in self._flights.values())
        if left:
            at = max(at, left[-1] + _HEADWAY, left[-_ABREAST] + _PATIENCE if len(left) >= _ABREAST else 0)
        if self._timer and self._timer.when() <= at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(at, self._depart)

    def _depart(self) -> None:
        now = self._loop.time()
        ready = [write for write in self._ready if not write.done.done()]
        self._timer = None
        self._ready = []
        self._suspects = {name: until for name, until in self._suspects.items() if until > now}
        recent = [flight for flight in self._flights.values() if flight.left + _PATIENCE > now]
        unsettled = {subject for flight in recent for subject in flight.group.written}
        # apart, so that a busy key does not cost everyone a second try
        calm = Group()
        suspect = Group()
        for write in ready:
            if not (unsettled.isdisjoint(write.guards) and unsettled.isdisjoint(write.updates)):
                self._ready.append(write)
            elif write.losses >= _LOSSES_IN_COMPANY and not write.updates:
                self._launch_alone(write)
            elif not self._admit(suspect if self._is_suspect(write) else calm, write):
                self._ready.append(write)
        for group in (calm, suspect):
            if 1 < len(group.writes) <= _CHEAPER_APART and not any(write.gated for write in group.writes):
                for write in group.writes:
                    self._launch_alone(write)
            elif group.writes:
                self._launch(group)
        if self._ready:
            self._timer = self._loop.call_later(_HEADWAY, self._depart_again)

    def _depart_again(self) -> None:
        self._timer = None
        self._depart_soon()

    def _is_suspect(self, write: Write) -> bool:
        return bool(self._suspects) and not self._suspects.keys().isdisjoint(
            (write.rivalry, *write.guards, *write.updates)
        )

    def _admit(self, group: Group, write: Write) -> bool:
        for subject in write.updates:
            write.bases[subject] = self.remembered.get(subject) or write.bases[subject]
        try:
            return group.admit(write)
        except (InvalidInput, LedgerError) as error:  # from an update
            _end([write], error)
            return True

    def _launch_alone(self, write: Write) -> None:
        group = Group()
        self._admit(group, write)
        if group.writes:
            self._launch(group)

    def _launch(self, group: Group) -> None:
        """In a task of the driver's own: one writer's cancel must not take the others' answers with it."""

        def landed(task: asyncio.Task[None]) -> None:
            error = LedgerError(_CLOSED) if task.cancelled() else task.exception()
            if error:
                _end(group.writes, error)
            del self._flights[task]
            self._depart_soon()

        task = self._loop.create_task(self._send(group), context=contextvars.Context())
        task.add_done_callback(landed)
        self._flights[task] = _Flight(group, self._loop.time())

    async def _send(self, group: Group) -> None:
        messages = guarded(group.messages(), group.guards, self._carrier)
        gated = any(write.gated for write in group.writes)
        if gated:
            messages = carrying(messages, [self._gate.guard()], self._carrier)
        try:
            last = await self._stream.write(messages)
        except Mismatch:
            if gated or len(group.writes) > 1:
                await self._find_losers(group)
            else:
                self._lose(group.writes[0], group.guards)
        except Refused:
            if len(group.writes) == 1:
                raise
            for write in group.writes:  # it may be the fault of one
                self._launch_alone(write)
        else:
            if messages[0].subject == self._carrier:
                self._sweeper.remove(self._carrier, 0, last)
            self._land(group, last)

    def _land(self, group: Group, last: int) -> None:
        versions, own = group.ends(last)
        updated = {subject for write in group.writes for subject in write.updates}
        for subject, version in versions.items():
            if subject in updated or self.remembered.get(subject):
                self.remembered.put(subject, Stored(group.keys[subject][0], version))
        for write, ends in own.items():
            versions.update(ends)
            if write.on_landing:
                write.on_landing(ends)
            if not write.done.done():
                write.done.set_result(ends)
        for write in self._ready:  # these would only fail the next batch
            if any(versions.get(subject, 0) > at for subject, at in write.guards.items()):
                _end([write], Conflict(_CHANGED))

    async def _find_losers(self, group: Group) -> None:
        now = dict(zip(group.guards, await asyncio.gather(*map(self._read, group.guards)), strict=True))
        moved = {subject for subject, at in group.guards.items() if now[subject].version != at}
        for subject in {subject for write in group.writes for subject in write.updates} & now.keys():
            self.remembered.put(subject, now[subject])
        again = []
        for write in group.writes:
            write.losses += 1
            write.bases.update((subject, now[subject]) for subject in write.updates if subject in now)
            lost = moved & write.guards.keys()
            if lost or (write.losses > _MOST_LOSSES and (write.guards or write.updates)):
                self._lose(write, lost)
            else:
                again.append(write)
        self._suspects.update(dict.fromkeys(moved, self._loop.time() + _SUSPECT_FOR))
        if not moved:  # then it was the gate, which does not stop every write
            self._ready[:0] = [write for write in again if not write.gated]
            again = [write for write in again if write.gated]
            self._depart_soon()
            await self._gate.wait()
        elif losses := max((write.losses - 1 for write in again if write.updates), default=0):
            await asyncio.sleep(uniform(0, 0.002 * 2 ** min(losses, 6)))  # or two workers could keep in step
        self._ready[:0] = again

    def _lose(self, write: Write, subjects: Iterable[str]) -> None:
        names = [write.rivalry] if write.rivalry else subjects
        self._suspects.update(dict.fromkeys(names, self._loop.time() + _SUSPECT_FOR))
        _end([write], Conflict(_CHANGED))


def _end(writes: Iterable[Write], error: BaseException) -> None:
    for write in writes:
        if not write.done.done():
            write.done.set_exception(error)
