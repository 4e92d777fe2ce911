"""The results that transactional tools commit with their SQL. One stays for as long as its call could run again."""

from collections.abc import Collection
from contextlib import suppress

import anyio
import msgspec

from .._values import _json
from .._values._errors import Conflict, LedgerError
from .._values._records import DEAD, INBOX, RECEIPT
from ._inbox import place_of
from ._ledger import Batch, Ledger
from ._paging import Span
from ._runtime import Runtime, logger

_INTERVAL = 60.0
_PAGE = 200


class Receipt(msgspec.Struct):
    session: str
    turn: str
    result: msgspec.Raw


async def keep_sweeping(runtime: Runtime) -> None:
    while True:
        try:
            await sweep(runtime.ledger)
        except LedgerError as error:
            logger.warning("cannot drop old receipts: %s", error)
        await anyio.sleep(min(_INTERVAL, runtime.settings.retention))


async def sweep(ledger: Ledger) -> None:
    """Drop the receipts of the turns that are neither in an inbox nor dead letters."""
    span = Span(RECEIPT, limit=_PAGE)
    while page := await ledger.scan_page(span):
        by_turn: dict[tuple[str, str], list[str]] = {}
        for key, stored in page:
            receipt = _json.decode(stored.value or b"", Receipt)
            by_turn.setdefault((receipt.session, receipt.turn), []).append(key)
        for (session, turn), keys in by_turn.items():
            await _drop_if_ended(ledger, session, turn, keys)
        span = span.past(page[-1][0], _PAGE)


async def _drop_if_ended(ledger: Ledger, session: str, turn: str, keys: Collection[str]) -> None:
    """A turn can go from the inbox to the dead letters and back, so the commit guards both."""
    last = await ledger.last(INBOX + session)
    if last and await place_of(ledger, session, turn):
        return
    batch = Batch(puts=dict.fromkeys(keys), durable=False)
    batch.expect_keys[DEAD + turn] = 0
    batch.expect_logs[INBOX + session] = last.position if last else 0
    with suppress(Conflict):
        await ledger.commit(batch)
