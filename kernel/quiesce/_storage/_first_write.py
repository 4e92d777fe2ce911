"""A kernel with no key may have opened a new ledger just before one with a key. So it looks again before it writes."""

import asyncio

from .._values._errors import LedgerError
from .._values._records import KEYRING
from ._ledger import Ledger


async def check_not_encrypted(ledger: Ledger) -> None:
    if (await ledger.get(KEYRING)).value:
        raise LedgerError("the ledger is encrypted: set its key in [encryption]")


class FirstWrite:
    """Once is enough: a ledger that holds anything is encrypted only by a conversion."""

    def __init__(self, ledger: Ledger, *, has_key: bool) -> None:
        self.must_wait = not has_key
        self._ledger = ledger
        self.is_allowed = has_key
        self._lock = asyncio.Lock()
        self._waiting = 0

    async def wait(self) -> None:
        """Writers leave in the order in which they came, and none goes by while some are still here."""
        self._waiting += 1
        try:
            async with self._lock:
                if not self.is_allowed:
                    await check_not_encrypted(self._ledger)
                    self.is_allowed = True
        finally:
            self._waiting -= 1
            self.must_wait = self._waiting > 0 or not self.is_allowed
