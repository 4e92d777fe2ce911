"""One connection that never gives up, with requests that say whether they can have arrived."""

import asyncio
import itertools
import math
import re
import secrets
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from random import uniform
from typing import Any, TypeVar

import anyio
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from ..._storage._runtime import logger
from ..._values._errors import LedgerError
from ._client import Client, Headers

T = TypeVar("T")

_TICK = 0.25
_HEADER_ROOM = 16 << 10  # the server's payload limit counts headers, and the client's check does not
_MOST_UNSENT = 256 << 20
_HAS_BATCHES = (2, 12, 0)
_SOUND_BATCHES = (2, 14, 4)
_FORBIDDEN = re.compile('permissions violation for publish to "(.*)"')
_DEAF = re.compile('permissions violation for subscription to "(.*)"')
_REFUSAL = re.compile("authorization|authentication", re.IGNORECASE)


class Unavailable(LedgerError):
    """A request had no effect, and may succeed if it is sent again."""


class NoResponders(Unavailable):
    """Nothing subscribes to a request's subject."""


class Unanswered(LedgerError):
    """A request was sent, and may or may not have had its effect."""


class Forbidden(LedgerError):
    def __init__(self, subject: str) -> None:
        super().__init__(f'the NATS user may not publish on "{subject}"')


class _Pending:
    __slots__ = ("answers", "future", "is_last", "patience", "subject", "ticks")

    def __init__(self, subject: str, patience: int, is_last: Callable[[Msg], bool] | None) -> None:
        self.subject = subject
        self.future: asyncio.Future[list[Msg] | LedgerError] = asyncio.get_running_loop().create_future()
        self.answers: list[Msg] = []
        self.is_last = is_last
        self.ticks = self.patience = patience

    def end(self, outcome: list[Msg] | LedgerError) -> None:
        if not self.future.done():
            self.future.set_result(outcome)


class _Listener:
    def __init__(self, subject: str, receive: Callable[[Msg], None]) -> None:
        self.subject = subject
        self.receive = receive
        self.subscription: Subscription | None = None
        self._client: Client | None = None

    async def attach(self, client: Client) -> None:
        if client is self._client:  # it began to listen while this client was connecting
            return
        self._client = client
        self.subscription = await client.listen(self.subject, self.receive)


class _Silence:
    """For how long a server has neither said anything nor taken any of a backlog."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._heard = self._unsent = 0

    def tick(self, client: Client) -> float:
        alive = client.heard != self._heard or client.unsent < self._unsent
        self._heard = client.heard
        self._unsent = client.unsent
        self._seconds = 0.0 if alive or not client.is_connected else self._seconds + _TICK
        return self._seconds


def nobody_listens(message: Msg) -> bool:
    """Whether this is the server's word that a request reached no subscriber."""
    headers = message.headers
    return (
        not message.data and headers is not None and headers.get("Status") == "503" and "Nats-Sequence" not in headers
    )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


class Connection:
    def __init__(
        self, urls: list[str], where: str, options: dict[str, Any], timeout: float, inbox_prefix: str = "_INBOX"
    ) -> None:
        self.inbox_prefix = inbox_prefix
        self.where = where
        self.timeout = timeout
        self._urls = urls
        self._options = {**options, "ping_interval": timeout / 15}
        self._client = Client()
        self._inbox = f"{inbox_prefix}.{secrets.token_hex(11)}."
        self._numbers = itertools.count()
        self._pending: dict[str, _Pending] = {}
        self._listeners = {_Listener(self._inbox + "*", self._answered)}
        self._error: Exception | None = None
        self._is_deaf = False  # the server will not let it hear answers
        self._open = False
        self._server = where  # the one that it is, or last was, connected to
        self._unserved: float | None = None  # seconds since a request failed, if none has succeeded since
        self._versions: set[tuple[int, ...]] = set()
        self.openings = 0  # rises with each new connection
        self.forbidden: set[str] = set()  # subjects that the server has refused, in lower case

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def capacity(self) -> int:
        """The most that one message can hold."""
        return max(self._client.max_payload - _HEADER_ROOM, self._client.max_payload // 2)

    def room_beside(self, headers: Headers) -> int:
        """The same, for a message whose headers may be large."""
        size = sum(len(f"{name}: {value}\r\n".encode()) for name, value in headers.items())
        return min(self.capacity, self._client.max_payload - size - 512)

    @property
    def has_jetstream(self) -> bool:
        return bool(self._client.greeting.get("jetstream"))

    async def open(self) -> None:
        client = self._client = Client()
        try:
            await client.connect(
                self._urls, name="quiesce", no_echo=True, connect_timeout=3, skip_subject_validation=True,
                max_outstanding_pings=1 << 30,  # `run` judges a silence
                flusher_queue_size=0, max_reconnect_attempts=1, reconnect_time_wait=0, error_cb=self._failed,
                disconnected_cb=self._disconnected, reconnected_cb=self._reconnected, **self._options,
            )  # fmt: skip
        except (OSError, ValueError, nats.errors.Error) as error:
            raise LedgerError(self._explain(self._error or error)) from None
        client.options.update(max_reconnect_attempts=-1, reconnect_time_wait=0.25)  # only the first try fails at once
        client.options.update(dont_randomize=True)  # so the server that was lost is tried last
        version = self._meet_server()
        if version < _HAS_BATCHES:
            raise LedgerError(
                f"the NATS server at {self._server} is too old: it is {_dotted(version)}, "
                f"and quiesce needs {_dotted(_SOUND_BATCHES)} or later"
            )
        for listener in list(self._listeners):
            await listener.attach(client)
        self._open = True

    def _meet_server(self) -> tuple[int, ...]:
        """Note which server this is, and return its version."""
        url = self._client.connected_url
        found = self._client.connected_server_version
        self._server = url.netloc.rpartition("@")[2] if url else self.where
        version = found.major, found.minor, found.patch
        if _HAS_BATCHES <= version < _SOUND_BATCHES and version not in self._versions:
            logger.warning(
                "the NATS server at %s is %s, which refuses valid commits at random, so a turn that reads several keys "
                "may be run again without end: upgrade it to %s or later",
                self._server, _dotted(version), _dotted(_SOUND_BATCHES),
            )  # fmt: skip
        self._versions.add(version)
        self._is_deaf = False
        self.openings += 1
        return version

    def _explain(self, error: Exception) -> str:
        # The server hangs up as it refuses, which can overtake its message.
        hung_up = isinstance(error, (ConnectionResetError, BrokenPipeError, nats.errors.UnexpectedEOF))
        if (hung_up and self._client.greeting.get("auth_required")) or _REFUSAL.search(str(error)):
            return f"the NATS server at {self.where} refused the credentials. Check [nats] in the config."
        if isinstance(error, (ssl.SSLError, nats.errors.SecureConnRequiredError, nats.errors.SecureConnWantedError)):
            return f"TLS with the NATS server at {self.where} failed: {error}. Check [nats.tls] in the config."
        reason = str(error) or "it did not answer"
        return f"the NATS server at {self.where} is unreachable: {reason}. Start it, or correct url."

    async def aclose(self) -> None:
        self._open = False
        with anyio.move_on_after(2, shield=True), suppress(OSError, nats.errors.Error):
            if self._client.options:
                await self._client.close()
        self._client.cut()

    async def run(self) -> None:
        """Time requests and servers out, in ticks of this loop: while the process is stalled, no server is late."""
        silence = _Silence()
        while True:
            await anyio.sleep(_TICK)
            seconds = silence.tick(self._client)
            if seconds >= max(self.timeout / 3, 1):
                logger.warning(
                    "the NATS server at %s has been silent for %g s, so it is dropped", self._server, seconds
                )
                self._client.cut()  # the client then finds the socket closed, and reconnects
                silence = _Silence()
            self._leave_if_cut_off()
            for pending in self._pending.values():
                pending.ticks -= 1
                if pending.ticks < 0:
                    pending.end(Unanswered(f"the NATS server at {self._server} did not answer in time"))
            if self._client.is_closed or not self._open:  # the client gives up for good on some errors of the server
                await self.aclose()
                with suppress(LedgerError):
                    await self.open()

    def _leave_if_cut_off(self) -> None:
        """A server that has lost its peers still answers pings, but JetStream cannot work through it."""
        if self._unserved is None or not self.connected or len(self._client.servers) < 2:
            return
        self._unserved += _TICK
        if self._unserved >= max(self.timeout / 3, 1):
            logger.warning("JetStream does not work through the NATS server at %s, so another is tried", self._server)
            self._client.cut()
            self._unserved = None

    async def _failed(self, error: Exception) -> None:
        self._error = error
        refused = _FORBIDDEN.search(str(error))
        if refused:
            self.forbidden.add(refused[1])
            for pending in self._pending.values():
                if pending.subject.lower() == refused[1]:
                    pending.end(Forbidden(pending.subject))
        unheard = _DEAF.search(str(error))
        if unheard and unheard[1] == f"{self._inbox}*".lower():
            self._is_deaf = True
            for pending in self._pending.values():
                pending.end(self._deafness())
        if self._open and self.connected and not isinstance(error, (OSError, nats.errors.StaleConnectionError)):
            logger.warning("NATS at %s: %s", self.where, error)

    def _deafness(self) -> LedgerError:
        return LedgerError(
            f'the NATS user may not subscribe to "{self.inbox_prefix}.>", so it hears no answer: '
            "allow that, or set inbox_prefix in [nats] to a subject that it may"
        )

    async def _disconnected(self) -> None:
        if self._open:
            logger.warning("lost the NATS server at %s, and will keep trying to reconnect", self._server)
        for pending in self._pending.values():
            pending.end(Unanswered(f"the connection to the NATS server at {self._server} was lost"))

    async def _reconnected(self) -> None:
        self._meet_server()
        self._unserved = None
        logger.info("reconnected to the NATS server at %s", self._server)

    async def publish(self, subject: str, data: bytes, headers: Headers | None = None, reply: str = "") -> None:
        if not self._client.is_connected:  # the client would keep the message, and send it at any later time
            raise Unavailable(f"the NATS server at {self.where} is unreachable")
        try:
            await self._client.publish(subject, data, reply, headers or None)
        except (OSError, nats.errors.Error) as error:
            raise LedgerError(f"cannot send to the NATS server at {self.where}: {error}") from None

    def post(self, subject: str, data: bytes, headers: Headers | None = None, reply: str = "") -> None:
        """As `publish`, for the driver's own headers and data that fits."""
        if not self._client.is_connected or self._client.pending_data_size > _MOST_UNSENT:
            raise Unavailable(f"the NATS server at {self.where} is unreachable")
        self._client.post(subject, reply, data, headers)

    async def flush(self) -> None:
        """Return once the server has all that was sent before."""
        with suppress(NoResponders):  # the client's own flush breaks if it is cancelled
            await self.request(self._inbox + "nobody.listens", b"")

    async def request(
        self,
        subject: str,
        data: bytes,
        headers: Headers | None = None,
        *,
        share: float = 0.2,
        is_last: Callable[[Msg], bool] | None = None,
    ) -> list[Msg]:
        """Send a request once, and wait a `share` of the timeout for each answer up to the last."""
        if self._is_deaf:
            raise self._deafness()
        reply = f"{self._inbox}{next(self._numbers)}"
        pending = self._pending[reply] = _Pending(subject, math.ceil(self.timeout * share / _TICK), is_last)
        try:
            if headers or len(data) > 1024:
                await self.publish(subject, data, headers, reply)
            else:
                self.post(subject, data, None, reply)
            outcome = await pending.future
        finally:
            del self._pending[reply]
        if isinstance(outcome, LedgerError):
            raise outcome
        return outcome

    def _answered(self, message: Msg) -> None:
        pending = self._pending.get(message.subject)
        if pending is None:
            return
        if nobody_listens(message):
            pending.end(NoResponders(f"JetStream at {self._server} is not answering: it may be choosing a leader"))
            return
        pending.answers.append(message)
        pending.ticks = pending.patience
        if pending.is_last is None or pending.is_last(message):
            pending.end(pending.answers)

    async def persist(self, attempt: Callable[[], Awaitable[T]], *, repeatable: bool = True) -> T:
        """Try until the timeout. Unless the request is `repeatable`, only while it is known to have had no effect."""
        pause = 0.002
        deadline = None
        while True:
            try:
                result = await attempt()
                self._unserved = None
                return result
            except (Unavailable, Unanswered) as error:
                self._unserved = self._unserved or 0.0
                deadline = deadline or anyio.current_time() + self.timeout
                if anyio.current_time() > deadline or (isinstance(error, Unanswered) and not repeatable):
                    raise
            pause = min(pause * 2, 0.4)
            await anyio.sleep(uniform(0, pause))

    @asynccontextmanager
    async def listen(self, subject: str, receive: Callable[[Msg], None]) -> AsyncIterator[None]:
        listener = _Listener(subject, receive)
        self._listeners.add(listener)
        try:
            with suppress(nats.errors.ConnectionClosedError):  # it is attached when the connection opens again
                await listener.attach(self._client)
            yield
        finally:
            self._listeners.remove(listener)
            with anyio.move_on_after(1, shield=True), suppress(OSError, nats.errors.Error):
                if listener.subscription:
                    await listener.subscription.unsubscribe()
