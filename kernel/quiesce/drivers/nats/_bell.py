"""Has the server say when a stream gains certain messages, so that an idle worker need not keep asking.

It is a consumer that is kept in memory and sends only headers. It is a hint: whenever it is not known to work, or the
stream is so busy that asking is cheaper, the worker asks.
"""

import secrets
from collections.abc import Callable, Sequence

import anyio
import msgspec
from anyio.abc import TaskGroup
from nats.aio.msg import Msg

from ..._storage._runtime import logger
from ..._values._errors import LedgerError
from ._connection import Forbidden
from ._stream import Refused, Stream, checked

_TICK = 0.25
_HEARTBEAT = 1.0
_SILENT_TICKS = 10
_TOO_BUSY = 100  # messages in a tick
_UNWANTED_AFTER = 60.0
_AFTER_A_FAULT = 1.0
_AFTER_A_RUSH = 10.0
_AFTER_A_REFUSAL = 600.0


class Bell:
    """`ring` gets the subject of each message, or None when any may have been missed."""

    def __init__(self, tasks: TaskGroup, stream: Stream, filters: Sequence[str], ring: Callable[[str | None], None]):
        self.works = False
        self.filters = filters
        self._tasks = tasks
        self._stream = stream
        self._ring = ring
        self._wanted_at: float | None = None  # None while it does not run
        self._heard = self._silent = 0

    def want(self) -> None:
        """It runs for as long as this is repeated."""
        if self._wanted_at is None:
            self._tasks.start_soon(self._run)
        self._wanted_at = anyio.current_time()

    def _is_wanted(self) -> bool:
        return anyio.current_time() - (self._wanted_at or 0) < _UNWANTED_AFTER

    async def _run(self) -> None:
        pause = _AFTER_A_FAULT  # a command that ends sooner needs no bell
        while self._is_wanted():
            await anyio.sleep(pause)
            try:
                pause = await self._listen()
            except (Forbidden, Refused) as error:
                logger.info("%s is polled, since it cannot have a consumer: %s", self._stream.name, error)
                pause = _AFTER_A_REFUSAL if isinstance(error, Forbidden) else _AFTER_A_RUSH
            except LedgerError:
                pause = _AFTER_A_FAULT
        self._wanted_at = None

    async def _listen(self) -> float:
        """Returns how long to go without."""
        connection = self._stream.connection
        name = f"quiesce-{secrets.token_hex(8)}"
        inbox = f"{connection.inbox_prefix}.{name}"
        async with connection.listen(inbox, self._hear):
            opened = connection.openings
            await self._create(name, inbox)
            self.works = True
            self._heard = 0
            self._silent = 0
            self._ring(None)
            try:
                while self._is_wanted() and self._silent < _SILENT_TICKS and connection.openings == opened:
                    if self._heard > _TOO_BUSY:
                        return _AFTER_A_RUSH
                    self._heard = 0
                    self._silent = self._silent + 1
                    await anyio.sleep(_TICK)
                return _AFTER_A_FAULT
            finally:
                self.works = False
                self._ring(None)

    async def _create(self, name: str, inbox: str) -> None:
        config = {
            "name": name,
            "deliver_subject": inbox,
            "deliver_policy": "new",
            "ack_policy": "none",
            "filter_subjects": self.filters,
            "headers_only": True,
            "mem_storage": True,
            "num_replicas": 1,
            "idle_heartbeat": int(_HEARTBEAT * 1e9),
            "inactive_threshold": int(2 * _HEARTBEAT * 1e9),  # the server removes it once nobody listens
        }
        request = msgspec.json.encode({"stream_name": self._stream.name, "config": config})
        subject = f"$JS.API.CONSUMER.CREATE.{self._stream.name}.{name}"
        checked((await self._stream.connection.request(subject, request))[0])

    def _hear(self, message: Msg) -> None:
        self._silent = 0
        if message.reply:  # a heartbeat has none
            self._heard += 1
            self._ring(message.subject)
