"""The messages of a broker that pushes them, until they are fetched."""

from collections import deque

import anyio

from quiesce.contracts.sources import BrokerMessage

UNACKNOWLEDGED = 1000  # that the broker may send ahead
_MOST = 20 * UNACKNOWLEDGED  # only messages that need no acknowledgement can pass that
_WAIT = 1.0


class Pushed:
    def __init__(self) -> None:
        self._messages: deque[BrokerMessage] = deque()
        self._changed = anyio.Event()
        self._error: Exception | None = None

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, message: BrokerMessage) -> None:
        if len(self._messages) >= _MOST:
            self.fail(ConnectionError("messages come faster than they are taken, and the broker does not hold them"))
            return
        self._messages.append(message)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def take(self, limit: int) -> list[BrokerMessage]:
        if not (self._messages or self._error):
            self._changed = anyio.Event()
            with anyio.move_on_after(_WAIT):
                await self._changed.wait()
        if self._error:  # what is here cannot be acknowledged now, so it will come again
            raise self._error
        return [self._messages.popleft() for _ in range(min(limit, len(self._messages)))]


def text_of(value: object) -> str:
    """A header's value."""
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    return "" if value is None else str(value)
