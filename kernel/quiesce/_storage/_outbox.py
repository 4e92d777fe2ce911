"""Events and messages that an app stores in its own transaction, and their way from there to the logs.

An open transaction can take no place in a log, since whatever came after it would have to wait. So the app inserts a
key under `OUTBOX`, and a worker that sees the key moves it, in a commit like any other. A key's value is two lines:
`[session, id]`, each of which may be null, and then the event or the delivery.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio

from .._values import _json
from .._values._decoding import decode_delivery, decode_event
from .._values._errors import Conflict, InvalidInput, LedgerError
from .._values._event import Event
from .._values._records import EVENTS, OUTBOX, POSTED, SEEN, Delivery
from ._inbox import event_key, message_key, remember
from ._ledger import Batch, Ledger, enqueue
from ._paging import Span
from ._runtime import Runtime, logger
from ._waking import POLL, Signal

_FIRST_PAGE = 8
_PAGE = 64
_BATCH_BYTES = 4 << 20


async def post(runtime: Runtime, connection: Any, session: str | None, id: str | None, item: Event | Delivery) -> None:
    if not runtime.app_database:
        raise InvalidInput('connection= needs the ledger in the same database: set url to "postgresql://..."')
    if not runtime.first_write.is_allowed:
        await runtime.first_write.wait()
    await runtime.app_database.post(connection, _json.dumps((session, id)) + b"\n" + _json.dumps(item))


async def keep_relaying(runtime: Runtime) -> None:
    posted = Signal()
    async with runtime.bus.subscribe(POSTED, posted.fire):
        while True:
            notice = posted.next
            try:
                await _relay_pages(runtime)
                await notice.wait(10 * POLL)  # the driver repeats its notice while anything is there
            except Conflict:  # another worker is at it
                await anyio.sleep(runtime.random.uniform(0, 0.05))
            except LedgerError as error:
                logger.warning("cannot take in what apps have committed: %s", error)
                await notice.wait(POLL)


async def relay(runtime: Runtime) -> None:
    """Move all that apps have committed so far. What they go on to commit cannot keep this from returning."""
    for newest, _ in await runtime.ledger.scan_page(Span(OUTBOX, limit=1, reverse=True)):
        while True:
            with suppress(Conflict):
                return await _relay_pages(runtime, before=newest + " ")


async def waiting_messages(ledger: Ledger) -> AsyncIterator[tuple[str, Delivery]]:
    """Those that no worker has moved yet, each with its session. It changes nothing."""
    after = ""
    while page := await ledger.scan_page(Span(OUTBOX, after=after, limit=_FIRST_PAGE)):
        after = page[-1][0]
        for _, stored in page:
            session, _, record = _split(stored.value or b"")
            if session is not None:
                yield session, decode_delivery(record)


async def _relay_pages(runtime: Runtime, before: str | None = None) -> None:
    """Each page is as long as the last one's values suggest will fill a batch, since a value may have megabytes."""
    limit = _FIRST_PAGE
    while page := await runtime.ledger.scan_page(Span(OUTBOX, before=before, limit=limit)):
        batch = Batch()
        size = 0
        for key, stored in page:
            if size >= _BATCH_BYTES:
                await runtime.commit(batch)
                batch = Batch()
                size = 0
            batch.expect_keys[key] = stored.version
            batch.puts[key] = None
            await _add(runtime, batch, stored.value or b"")
            size += len(stored.value or b"")
        await runtime.commit(batch)
        largest = max(len(stored.value or b" ") for _, stored in page)
        limit = min(_BATCH_BYTES // largest + 1, _PAGE)


def _split(posted: bytes) -> tuple[str | None, str | None, bytes]:
    """The session, the id and the record. If that cannot be read, whoever meets it next makes it a dead letter."""
    address, _, record = posted.partition(b"\n")
    try:
        session, id = _json.decode(address, tuple[str | None, str | None])
    except InvalidInput:
        return None, None, posted
    return session, id, record


async def _add(runtime: Runtime, batch: Batch, posted: bytes) -> None:
    session, id, record = _split(posted)
    if session is None:
        if id is None or await _is_first(runtime, batch, event_key(id), decode_event(record).id):
            batch.appends.append((EVENTS, record))
        return
    delivery = decode_delivery(record)
    if id is None or await _is_first(runtime, batch, message_key(session, delivery.scope, id), delivery.id):
        enqueue(batch, session, delivery, record)


async def _is_first(runtime: Runtime, batch: Batch, id: str, receipt: str) -> bool:
    key = SEEN + id
    if key in batch.puts:
        return False
    seen = await runtime.ledger.get(key)
    if seen.value is not None:
        return False
    batch.expect_keys[key] = seen.version
    remember(runtime, batch, key, receipt)
    return True
