"""Dropping the routed events and the dedupe ids that are past their retention."""

import anyio

from .._storage._ledger import Batch, read_page
from .._storage._runtime import Runtime, logger
from .._storage._waking import POLL
from .._values import _json
from .._values._decoding import decode_event
from .._values._errors import Conflict, LedgerError
from .._values._records import CURSOR, EVENTS, IDS, PUBLISHED

_INTERVAL = 60.0


async def keep_expiring(runtime: Runtime) -> None:
    pause = POLL
    while True:
        await anyio.sleep(pause)
        try:
            pause = 0 if await _expire(runtime) else min(_INTERVAL, runtime.settings.retention)
            shrink = getattr(runtime.ledger, "shrink", None)  # a driver that keeps a file has it
            if pause and shrink:
                await shrink(False)
        except Conflict:  # another worker is at it
            pause = POLL
        except LedgerError as error:
            logger.warning("cannot drop old events: %s", error)
            pause = POLL


async def _expire(runtime: Runtime) -> bool:
    """Drop one batch. True if there was any."""
    ledger = runtime.ledger
    oldest = runtime.clock() - runtime.settings.retention
    batch = Batch(durable=False)
    readers = (CURSOR, PUBLISHED) if runtime.outside else (CURSOR,)
    passed_on = min([int((await ledger.get(key)).value or 0) for key in readers])
    through = {}
    for record in await read_page(ledger, EVENTS, 0):
        if record.position > passed_on or decode_event(record.value).time >= oldest:
            break
        through[EVENTS] = record.position
    for record in await read_page(ledger, IDS, 0):
        time, key = _json.decode(record.value)
        if time >= oldest:
            break
        seen = await ledger.get(key)
        if seen.value and _json.decode(seen.value)[1] == time:  # or it was seen again since
            batch.expect_keys[key] = seen.version
            batch.puts[key] = None
        through[IDS] = record.position
    if through:
        batch.trims = [(log, 0, position) for log, position in through.items()]
        await ledger.commit(batch)
    return bool(through)
