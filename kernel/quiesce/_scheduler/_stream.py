"""Following one turn from outside, in whichever process it runs."""

import math
from collections import deque
from typing import Self

import msgspec

from .._storage._inbox import is_cancelled, place_of, refusal, still_waiting
from .._storage._ledger import Record
from .._storage._runtime import Runtime, logger
from .._storage._waking import POLL
from .._triggers._workers import is_alive, read_workers
from .._values._decoding import decode_head, decode_session
from .._values._errors import suggest
from .._values._records import RECAP, SESSION, Edge, Progress
from .._values._updates import RECAPPED, Committed, Ending, Failed, Output, Started, Update, Waiting, ending_of
from ._timed_signal import TimedSignal


class _Numbered(msgspec.Struct, gc=False):
    at: tuple[int, int, int, int] | None = (
        None  # the attempt, led by its session's version, and the update's number in it
    )


_decode_update = msgspec.json.Decoder(Update).decode
_decode_number = msgspec.json.Decoder(_Numbered).decode
_decode_recap = msgspec.json.Decoder(list[msgspec.Raw]).decode
_OUTPUT = b'{"type":"output"'
_LONGEST_POLL = 8 * POLL
_BACKLOG = 100_000  # a reader that falls this far behind loses output, never the ending


class Stream:
    """The updates of one turn, ending in `Committed`, `Waiting` or `Failed`. Leaving it does not cancel the turn."""

    def __init__(self, follower: "Follower") -> None:
        self.session = follower.session
        self.turn = follower.turn
        self._follower = follower

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        return await self._follower.next()

    async def take(self, timeout: float) -> list[Update]:
        """All the updates that have come. It is empty after the ending, or if none comes for `timeout` seconds."""
        return await self._follower.take(timeout)

    async def ending(self) -> Ending:
        """Skip the output, and return how the turn ended."""
        return await self._follower.ending()

    async def waiting_for(self) -> list[str]:
        """The keys that the session is parked on now, if any. Another task may ask while this one iterates."""
        return await self._follower.waiting_for()


class Follower:
    def __init__(self, runtime: Runtime, session: str, turn: str, scope: str | None, through_waits: bool) -> None:
        self.foreign_handler: str | None = None  # the turn's, if this kernel cannot run it
        self._scope = scope
        self._inbox_position = 0
        self.session = session
        self.turn = turn
        self._runtime = runtime
        self._through_waits = through_waits
        self._log_position = 0
        self._attempts = 0
        self._updates: deque[Update] = deque(maxlen=_BACKLOG)
        self._arrived = TimedSignal()
        self._should_look = False
        self._skips_output = False
        self._ending: Ending | None = None
        self._latest: Progress | Edge | None = None
        self._attempt_id: tuple[int, ...] = (0, 0, 0)  # of the attempt whose updates are being read
        self._next_number = 0  # of the update that is due from that attempt
        self._has_gap = False
        self._asked_at = -math.inf

    async def start(self, turn: str, place: int | None, last: Record | None) -> None:
        """`last` is the session's last record from before the message was sent."""
        self.turn = turn
        record = decode_head(last.value) if last else None
        if place is None:  # it was sent before
            handled = record.head.cursor if record else 0
            place = await place_of(self._runtime.ledger, self.session, turn, handled)
            self._has_gap = bool(place) and not self._next_number
            self._ask_for_recap()
        self._inbox_position = place
        if not place:  # it was refused, or its turn has ended, perhaps long ago
            self._should_look = True
        elif last:
            self._log_position = last.position - 1
            self._should_look = isinstance(record, Progress)

    def receive(self, payload: bytes) -> None:
        if self._skips_output and payload.startswith(_OUTPUT):
            return
        if payload.startswith(RECAPPED):
            if self._has_gap:
                for shown in _decode_recap(payload[len(RECAPPED) : -1]):
                    self.receive(bytes(shown))
            return
        update = _decode_update(payload)
        if isinstance(update, Waiting):
            self._should_look = True  # the notice may be out of date, and the ledger is not
        elif update.turn == self.turn and self._is_next(_decode_number(payload).at):
            if isinstance(update, Started):  # a worker's count falls behind if the ledger failed to store it
                self._attempts = max(update.attempt, self._attempts + 1)
                update = Started(self.turn, self._attempts)
                if self._skips_output:
                    return
            self._updates.append(update)
        self._arrived.fire()

    def _is_next(self, at: tuple[int, int, int, int] | None) -> bool:
        """Each attempt's updates pass once and in order. After a gap, none passes until a recap fills it."""
        if at is None:
            return True
        attempt_id = at[:3]
        number = at[3]
        if attempt_id[0] < self._attempt_id[0]:  # from a worker that has lost the session
            return False
        expected = self._next_number if attempt_id == self._attempt_id else 0
        if number == expected:
            self._attempt_id = attempt_id
            self._next_number = number + 1
            self._has_gap = False
        elif number > expected:
            self._has_gap = True
            self._runtime.loop.call_soon(self._ask_for_recap)  # not from inside the notice that is being delivered
        return number == expected

    def _ask_for_recap(self) -> None:
        if not self._has_gap or self._skips_output:
            return
        now = self._runtime.loop.time()
        if now > self._asked_at + POLL / 2:
            self._asked_at = now
            self._runtime.bus.publish(RECAP, self.session.encode())

    async def next(self) -> Update:
        if self._ending:
            raise StopAsyncIteration
        patience = POLL  # it grows, or thousands of streams would spend the worker's time on looking
        while not self._updates:
            if not await self._listen(patience):
                patience = min(2 * patience, _LONGEST_POLL)
                if patience == _LONGEST_POLL:
                    await self._warn_if_nobody_can_run_it()
        return self._pop()

    async def take(self, timeout: float) -> list[Update]:
        while not (self._updates or self._ending) and await self._listen(timeout):
            pass
        taken = []
        while self._updates and not self._ending:
            taken.append(self._pop())
        return taken

    async def _listen(self, patience: float) -> bool:
        """Look at the ledger if there is reason to, or else wait for a notice. False if none came."""
        if self._should_look:
            self._should_look = False
            ending = await self._from_ledger()
            if ending:
                if not (self._updates or isinstance(ending, Waiting)):
                    await self._arrived.wait(0.1)  # output may be on its way
                self._updates.append(ending)
        elif not await self._arrived.wait(patience):
            self._should_look = True
            self._ask_for_recap()
            return False
        return True

    def _pop(self) -> Update:
        update = self._updates.popleft()
        if not isinstance(update, (Started, Output)):
            self._ending = update
        return update

    async def ending(self) -> Ending:
        self._skips_output = True
        try:
            while not self._ending:
                await self.next()
        finally:
            self._skips_output = False
        return self._ending

    async def waiting_for(self) -> list[str]:
        last = await self._runtime.ledger.last(SESSION + self.session)
        if not last:
            return []
        keys = await self._parked_on(decode_session(last.value))
        if keys and await refusal(self._runtime, self.session, self._scope):  # the session is another scope's
            return []
        return keys

    async def _warn_if_nobody_can_run_it(self) -> None:
        handler = self.foreign_handler
        self.foreign_handler = None  # once is enough
        if handler is None or self._attempts:
            return
        alive = [each for each in await read_workers(self._runtime.ledger) if is_alive(each, self._runtime)]
        known = {name for worker in alive for name in worker.handlers}
        if handler not in known:
            message = 'session "%s" waits for a worker with the handler "%s".%s'
            logger.warning(message, self.session, handler, suggest(handler, known))

    async def _from_ledger(self) -> Ending | None:
        ledger = self._runtime.ledger
        ending: Committed | Failed | None = None
        for stored in await ledger.read(SESSION + self.session, self._log_position):
            record = decode_session(stored.value)
            self._log_position = stored.position
            self._latest = record
            if isinstance(record, Edge) and record.turn.id == self.turn:
                ending = ending_of(self.session, record.turn)
        if ending:
            return ending
        error = await refusal(self._runtime, self.session, self._scope)
        if error:
            return Failed(self.turn, self.session, error, cancelled=False, usage=[])
        handled = self._latest.head.cursor if self._latest else 0
        if self._inbox_position <= handled:
            return Failed(self.turn, self.session, "the session was deleted", cancelled=True, usage=[])
        if self._through_waits:
            return None
        keys = await self._parked_on(self._latest)
        if keys:
            return Waiting(self.turn, self.session, keys)
        return None

    async def _parked_on(self, latest: Progress | Edge | None) -> list[str]:
        ledger = self._runtime.ledger
        now = self._runtime.clock()
        if isinstance(latest, Progress) and await still_waiting(ledger, latest.status, now):
            if await is_cancelled(ledger, latest.turn):
                return []
            return latest.status.waiting
        return []
