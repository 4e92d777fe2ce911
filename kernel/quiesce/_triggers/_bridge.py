"""Between the event log and the other clients of a broker: their messages come in, and what turns emit goes out."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

import anyio
import msgspec

from .._storage._bus import Feed, Letter, Outside
from .._storage._ledger import Batch, Lease, read_page
from .._storage._runtime import Runtime, logger
from .._storage._waking import POLL, Signal, background
from .._values import _json
from .._values._decoding import decode_event
from .._values._errors import Conflict, LedgerError
from .._values._event import Event, matches
from .._values._records import ACCEPTED, ARRIVED, EVENTS, FEEDS, PUBLISHED
from .._values._traceparent import trace_headers
from ._intake import add_dead_letter, add_event, read_payload

# Leases under names that no session can have.
_CARRYING = "\0carrying"
_LISTENING = "\0listening"
PUBLISH = "(publish)"  # in progress of a handler, in the dead letter of an event that could not go out
_BATCH = 200
_FEED_POLL = 0.05
_LISTEN_INTERVAL = 10.0
_STALLED = "cannot exchange messages with other clients: %s"


class _FeedProgress(msgspec.Struct):
    """How far a feed has been read, and from where each pattern applies, so that a new one skips the past."""

    position: int
    created: float
    since: dict[str, int] = {}

    def wants(self, letter: Letter) -> bool:
        return any(
            letter.position > start and matches(pattern, letter.subject) for pattern, start in self.since.items()
        )


class Bridge:
    def __init__(self, runtime: Runtime, outside: Outside, patterns: Callable[[], Awaitable[Collection[str]]]) -> None:
        self._runtime = runtime
        self._ledger = runtime.ledger
        self._outside = outside
        self._patterns = patterns
        self._listened: tuple[Collection[str], float] | None = None
        self._accepted = Signal()
        self._arrived = Signal()

    async def listen(self, coming: Collection[str] = ()) -> None:
        """Have the broker keep the messages that the recorded triggers want, and those on the `coming` patterns."""
        if not coming and await self._has_just_listened():
            return
        lease = await self._take_listening_lease()
        try:
            patterns = {*await self._patterns(), *coming}
            feeds = await self._outside.listen(patterns)
            await self._record_feeds(feeds, patterns)
            self._arrived.fire()  # there may be a new feed
            self._listened = None
            if not coming:
                self._listened = patterns, anyio.current_time() + _LISTEN_INTERVAL
        finally:
            await self._release(lease)

    async def _has_just_listened(self) -> bool:
        if not self._listened:
            return False
        patterns, good_until = self._listened
        return patterns == await self._patterns() and anyio.current_time() < good_until

    async def _take_listening_lease(self) -> Lease:
        """Two workers that changed the broker's subjects at once could each drop the other's new one."""
        while True:
            lease = await self._ledger.claim(_LISTENING, self._runtime.settings.lease)
            if lease:
                return lease
            await anyio.sleep(_FEED_POLL)

    async def _record_feeds(self, feeds: Collection[Feed], patterns: set[str]) -> None:
        while True:
            old, version = await self._read_progress()
            new = {}
            for feed in feeds:
                progress = old.get(feed.name, _FeedProgress(feed.start, feed.created))
                if progress.created != feed.created and progress.position > feed.end:  # it was deleted and made again
                    progress = _FeedProgress(0, feed.created, dict.fromkeys(progress.since, 0))
                since = {pattern: progress.since.get(pattern, feed.start) for pattern in patterns}
                new[feed.name] = _FeedProgress(progress.position, progress.created, since)
            with suppress(Conflict):
                if new != old:
                    await self._ledger.commit(Batch(expect_keys={FEEDS: version}, puts={FEEDS: _json.dumps(new)}))
                return

    async def caught_up(self) -> bool:
        progress_by_feed, _ = await self._read_progress()
        for name, progress in progress_by_feed.items():
            _, through = await self._outside.read(name, progress.position, 1)
            if through != progress.position:
                return False
        unpublished = await self._ledger.read(EVENTS, await self._published_through(), 1)
        return not unpublished

    async def _published_through(self) -> int:
        stored = await self._ledger.get(PUBLISHED)
        return int(stored.value or 0)

    async def finish(self) -> None:
        """Give the last turns' events a moment to go out. Otherwise they wait for the next worker."""
        with anyio.move_on_after(2 * POLL):
            last = await self._ledger.last(EVENTS)
            while last and await self._published_through() < last.position:
                await anyio.sleep(_FEED_POLL / 5)

    async def run(self) -> None:
        """One worker at a time carries messages, so that each is seldom published twice."""
        ttl = self._runtime.settings.lease
        bus = self._runtime.bus
        async with bus.subscribe(ACCEPTED, self._accepted.fire), bus.subscribe(ARRIVED, self._arrived.fire):
            while True:
                notice = self._accepted.next
                try:
                    lease = await self._ledger.claim(_CARRYING, ttl)
                    if lease:
                        await self._carry(lease, ttl)
                except LedgerError as error:
                    logger.warning(_STALLED, error)
                await anyio.sleep(POLL)
                await notice.wait(min(self._runtime.poll, ttl / 2) - POLL)

    async def _carry(self, lease: Lease, ttl: float) -> None:
        try:
            async with background() as tasks:
                tasks.start_soon(self._repeat, self._take_in, self._feed_poll, self._arrived)
                tasks.start_soon(self._repeat, self._send_out, lambda: self._runtime.poll, self._accepted)
                while not await self._ledger.renew([lease], ttl):
                    await anyio.sleep(ttl / 3)
        finally:
            await self._release(lease)
            self._runtime.bus.publish(ACCEPTED, b"")  # so that another worker takes over at once

    def _feed_poll(self) -> float:
        if self._outside.gives_notice:
            return self._runtime.poll
        return _FEED_POLL

    async def _release(self, lease: Lease) -> None:
        with anyio.move_on_after(1, shield=True), suppress(LedgerError):
            await self._ledger.release(lease)

    async def _repeat(self, step: Callable[[], Awaitable[bool]], interval: Callable[[], float], signal: Signal) -> None:
        while True:
            notice = signal.next
            more = False
            try:
                more = await step()
            except Conflict:
                more = True
            except LedgerError as error:
                logger.warning(_STALLED, error)
                await anyio.sleep(POLL)
                more = True
            if more:
                await anyio.sleep(0)
            else:
                await notice.wait(interval())

    async def _read_progress(self) -> tuple[dict[str, _FeedProgress], int]:
        stored = await self._ledger.get(FEEDS)
        return _json.decode(stored.value or b"{}", dict[str, _FeedProgress]), stored.version

    async def _take_in(self) -> bool:
        progress_by_feed, version = await self._read_progress()
        batch = Batch(expect_keys={FEEDS: version})
        moved = []
        for name, progress in progress_by_feed.items():
            letters, through = await self._outside.read(name, progress.position, _BATCH)
            for letter in letters:
                if progress.wants(letter):
                    add_event(self._runtime, batch, _event_of(letter))
            if through != progress.position:
                progress.position = through
                moved.append(name)
        if moved:
            batch.puts[FEEDS] = _json.dumps(progress_by_feed)
            await self._runtime.commit(batch)
            for name in moved:
                await self._outside.discard(name, progress_by_feed[name].position)
        return bool(moved)

    async def _send_out(self) -> bool:
        records = await read_page(self._ledger, EVENTS, await self._published_through())
        if not records:
            return False
        decoded = (decode_event(record.value) for record in records)
        events = {event.id: event for event in decoded if event.cause is not None}  # only a turn's has a cause
        refused = await self._outside.publish([*map(letter_of, events.values())]) if events else {}
        # Unguarded, which is cheaper: a stalled worker can only move it back, and so repeat some events.
        batch = Batch(puts={PUBLISHED: b"%d" % records[-1].position}, durable=bool(refused))
        for id, error in refused.items():
            add_dead_letter(self._runtime, batch, events[id], PUBLISH, error)
        await self._ledger.commit(batch)
        return True


def _event_of(letter: Letter) -> Event:
    data, added = read_payload(letter.payload)
    return Event(letter.subject, data, letter.id, letter.time, headers=letter.headers | added)


def letter_of(event: Event) -> Letter:
    headers = {"Quiesce-Cause": event.cause or ""}
    if event.scope:
        headers["Quiesce-Scope"] = event.scope
    if event.headers:
        headers |= trace_headers(event.headers)
    return Letter(event.subject, _json.dumps(event.data), event.id, event.time, headers)
