"""Publishing turns' events for other clients. One that cannot go out is reported, and the rest go on."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio
import msgspec
from nats.aio.msg import Msg

from ..._storage._bus import Letter
from ..._storage._runtime import logger
from ._client import Headers
from ._connection import Connection, Forbidden, Unanswered, Unavailable
from ._names import Names
from ._parts import PART, WHOLE, split
from ._stream import Refused, Stream, checked

ORIGIN = "Quiesce-Namespace"
ID = "Nats-Msg-Id"


class _Undeliverable(Exception):
    """The fault is with this letter or its subject, and not with the broker."""


class _Acknowledgement(msgspec.Struct):
    stream: str


def _is_from_a_stream(answer: Msg) -> bool:
    """A plain subscriber may answer too."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return bool(msgspec.json.decode(answer.data, type=_Acknowledgement))
    return False


class Publisher:
    def __init__(self, connection: Connection, names: Names, keeper: Callable[[str], str | None]) -> None:
        self._connection = connection
        self._names = names
        self._keeper = keeper  # names the stream that acknowledges a subject's messages
        self._ledger = Stream(connection, names.ledger_stream)
        self._down: dict[str, float] = {}  # streams that were given up on, and when each is next worth a try

    async def publish(self, letters: Sequence[Letter]) -> dict[str, str]:
        refused: dict[str, str] = {}
        self._connection.forbidden.clear()
        for letter in letters:
            try:
                await self._send(letter)
            except (_Undeliverable, Forbidden) as error:
                refused[letter.id] = str(error)
        await self._connection.flush()
        for letter in letters:  # a plain publish has no answer, so only now has the server had its say
            subject = self._names.outside + letter.subject
            if subject.lower() in self._connection.forbidden:
                refused[letter.id] = str(Forbidden(subject))
        return refused

    async def _send(self, letter: Letter) -> None:
        subject = self._names.outside + letter.subject
        stream = self._keeper(subject)
        headers = {**letter.headers, ORIGIN: self._names.namespace, ID: letter.id}
        room = self._connection.room_beside(headers)
        if room < 1024:
            raise _Undeliverable("its headers leave no room within the server's max_payload")
        for data, place in split(letter.payload, room):
            own = headers | {**place, WHOLE: letter.id, ID: f"{letter.id}-{place[PART]}"} if place else headers
            if stream:
                await self._insist(stream, partial(self._store, stream, subject, data, own))
            else:
                await self._connection.publish(subject, data, own)

    async def _store(self, stream: str, subject: str, data: bytes, headers: Headers) -> None:
        try:
            checked((await self._connection.request(subject, data, headers, is_last=_is_from_a_stream))[-1])
        except Refused as error:
            raise _Undeliverable(f"the stream {stream} did not store it: {error}") from None
        self._down.pop(stream, None)

    async def _insist(self, stream: str, store: Callable[[], Awaitable[None]]) -> None:
        """A stream gets two timeouts to come back. After that it gets one try in each, and holds up nothing."""
        tries: list[Callable[[], Awaitable[None]]] = []
        if stream not in self._down:
            tries = [partial(self._connection.persist, store)] * 2
        elif anyio.current_time() > self._down[stream]:
            tries = [store]
        for attempt in tries:
            try:
                return await attempt()
            except (Unavailable, Unanswered) as error:
                await self._ledger.info()  # raises if it is the broker that is down, and then every letter waits
                logger.warning("outgoing events wait for the stream %s: %s", stream, error)
        if tries:
            self._down[stream] = anyio.current_time() + self._connection.timeout
        raise _Undeliverable(f"the stream {stream} does not answer")
