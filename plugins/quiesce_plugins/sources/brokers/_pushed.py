"""The messages of a broker that pushes them, until they are fetched."""

from collections import deque

import anyio

from quiesce.contracts.sources import BrokerMessage

UNACKNOWLEDGED = 1000  # that the broker may send ahead
_MOST = 20 * UNACKNOWLEDGED  # for messages that need no acknowledgement, and a broker that sends too many
_WAIT = 1.0


class Pushed:
    def __init__(self) -> None:
        self._messages: deque[BrokerMessage] = deque()
        self._changed = anyio.Event()
        self._error: Exception | None = None
        self.has_overflowed = False  # and takes no more, so that what it holds has no gap

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, message: BrokerMessage) -> None:
        if len(self._messages) >= _MOST:
            self.has_overflowed = True
        if self.has_overflowed:
            return
        self._messages.append(message)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    async def take(self, limit: int) -> list[BrokerMessage]:
        if not (self._messages or self._error):
            self._changed = anyio.Event()
            with anyio.move_on_after(_WAIT):
                await self._changed.wait()
        self.raise_if_failed()  # what is here cannot be acknowledged now, so it will come again
        return [self._messages.popleft() for _ in range(min(limit, len(self._messages)))]


def text_of(value: object) -> str:
    """A header's value."""
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    return "" if value is None else str(value)
