"""Keeping each worker's copy of a small collection up to date, for the price of one read a look."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from quiesce import Kernel, LedgerError
from quiesce.lowlevel import ChangeNotices

__all__ = ["Mirror", "poll"]

_PERIOD = 0.5


class Mirror:
    """Whoever changes the collection also gives `change_key` a new value, of any kind.

    Name it `NAME/changed`, and an idle worker on NATS is told of a change, and need not ask.
    """

    def __init__(self, kernel: Kernel, collection: str, change_key: str) -> None:
        self._kernel = kernel
        self._collection = collection
        self._change_key = change_key
        self._seen: Any = None
        self._notices = ChangeNotices(kernel, change_key)

    async def refresh(self, adopt: Callable[[dict[str, Any]], None]) -> None:
        """If the collection has changed, give all of it to `adopt`. If that raises, the next refresh tries again."""
        if not self._notices.may_have_changed():
            return
        with self._notices.reading():
            change = await self._kernel.get(self._change_key)
            if change != self._seen:
                adopt(await self._kernel.scan(self._collection))
                self._seen = change


async def poll(look: Callable[[], Awaitable[None]], what: str) -> None:
    """Look now and then twice a second, through any outage of the ledger. Give it to `plugin.spawn`."""
    while True:
        try:
            await look()
        except LedgerError as error:
            logging.getLogger("quiesce").warning("cannot look for %s: %s", what, error)
        await anyio.sleep(_PERIOD)
