"""Removes what is no longer needed, a little later, so that a turn does not wait for it and many share a purge."""

from collections import OrderedDict
from contextlib import suppress

import anyio

from ..._storage._runtime import logger
from ..._storage._waking import Signal
from ..._values._errors import LedgerError
from ._stream import Stream

_DELAY = 1.0
_MOST_AT_ONCE = 16
_BACKLOG_FOR_EACH = 128
_LINKS = 50_000


class Sweeper:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._ranges: dict[tuple[str, int], int] = {}  # (filter, after): through
        self._previous: OrderedDict[int, int] = OrderedDict()  # of records that this process appended
        self._added = Signal()

    def remove(self, filter: str, after: int, through: int) -> None:
        self._ranges[filter, after] = max(through, self._ranges.get((filter, after), 0))
        self._added.fire()

    def link(self, sequence: int, previous: int) -> None:
        """Note which message came just before another on its subject. A journal can then be removed unread."""
        self._previous[sequence] = previous
        if len(self._previous) > _LINKS:
            self._previous.popitem(last=False)

    async def run(self) -> None:
        try:
            while True:
                if not self._ranges:
                    await self._added.next.wait()
                await anyio.sleep(_DELAY)
                # The server makes turns wait behind all that is asked at once, so only a backlog is worth hurrying.
                await self._sweep(min(1 + len(self._ranges) // _BACKLOG_FOR_EACH, _MOST_AT_ONCE))
        finally:
            with anyio.move_on_after(5, shield=True):
                if self._stream.connection.connected:
                    await self._sweep(_MOST_AT_ONCE)

    async def _sweep(self, at_once: int) -> None:
        work = iter(list(self._ranges.items()))

        async def sweep_some() -> None:
            for (filter, after), through in work:
                try:
                    await self._remove(filter, after, through)
                except LedgerError as error:
                    logger.info("cannot purge yet: %s", error)
                    return
                with suppress(KeyError):
                    if self._ranges[filter, after] == through:
                        del self._ranges[filter, after]

        async with anyio.create_task_group() as tasks:
            for _ in range(at_once):
                tasks.start_soon(sweep_some)

    async def _remove(self, filter: str, after: int, through: int) -> None:
        if not after:
            await self._stream.purge(filter, through)
            return
        while through > after and through in self._previous:
            await self._stream.delete(through)
            through = self._previous.pop(through)
        while after < through and (messages := await self._stream.read(filter, after, 4)):  # a purge has no lower bound
            for message in messages:
                if message.sequence <= through:
                    await self._stream.delete(message.sequence)
            after = messages[-1].sequence
