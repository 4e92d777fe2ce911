"""The ports, with each value sealed on its way in and opened on its way out. Names pass as they are."""

import base64
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from ..._values._errors import LedgerError
from ..._values._event import matches
from ..._values._records import EVENTS, FORMAT_KEY, IMPORTING, INBOX, KEYRING, OUTBOX
from .._bus import AppDatabase, Bus, Letter, Outside
from .._ledger import Batch, Ledger, Record, Stored, Update
from .._paging import Span
from ._keyring import UnknownDataKey, Unsealable

if TYPE_CHECKING:
    from ._encryption import Encryption

_PLAIN_KEYS = (FORMAT_KEY, IMPORTING, KEYRING)  # read before there is a keyring
_ARMOURED = b"~"  # then base64, for what passes through an app's connection as text
_UNREADABLE = b"not authentic: "  # no JSON starts so
_LastOfEach = Callable[[Sequence[str]], Awaitable[list[Record | None]]]


def _key_name(key: str) -> str:
    return f'key "{OUTBOX if key.startswith(OUTBOX) else key}"'  # the database chooses the rest of such a key


def _log_name(log: str) -> str:
    return f'record of "{log}"'


class _Wrapper:
    """What holds no value, such as a lease, goes straight to the port."""

    def __init__(self, port: Any) -> None:
        self._port = port

    def __getattr__(self, name: str) -> Any:
        return getattr(self._port, name)


class SealingLedger(_Wrapper):
    _port: Ledger

    def __init__(self, ledger: Ledger, encryption: "Encryption", last_of_each: _LastOfEach | None = None) -> None:
        super().__init__(ledger)
        self._encryption = encryption
        self._last_of_each = last_of_each

    async def commit(self, batch: Batch) -> dict[str, int]:
        self._encryption.look_if_due()
        seal = self._encryption.keyring.seal
        sealed = msgspec.structs.replace(
            batch,
            puts={key: self._seal_value(key, value) for key, value in batch.puts.items()},
            appends=[(log, seal(_log_name(log), value)) for log, value in batch.appends],
            updates={key: partial(self._update, key, update) for key, update in batch.updates.items()},
        )
        try:
            positions = await self._port.commit(sealed)
        except UnknownDataKey:  # from an update. Only the caller knows whether it may try again.
            await self._encryption.read_keyring()
            raise
        batch.versions = sealed.versions
        return positions

    def _update(self, key: str, update: Update, old: bytes | None) -> tuple[bytes | None, list[tuple[str, str]]]:
        new, wakes = update(self._open_value(key, old))
        return self._seal_value(key, new), wakes

    def _seal_value(self, key: str, value: bytes | None) -> bytes | None:
        if value is None or key in _PLAIN_KEYS:
            return value
        return self._encryption.keyring.seal(_key_name(key), value)

    def _open_value(self, key: str, value: bytes | None) -> bytes | None:
        if value is None or key in _PLAIN_KEYS:
            return value
        if key.startswith(OUTBOX) and value.startswith(b"["):  # from `emit` or `send` in SQL, which has no key
            return value
        if value.startswith(_ARMOURED):
            with suppress(ValueError):
                value = base64.b64decode(value[len(_ARMOURED) :])
        return self._encryption.keyring.open(_key_name(key), value)

    async def _stored(self, key: str, stored: Stored) -> Stored:
        try:
            return Stored(self._open_value(key, stored.value), stored.version)
        except UnknownDataKey:
            await self._encryption.read_keyring()
            return Stored(self._open_value(key, stored.value), stored.version)

    async def _record(self, log: str, record: Record) -> Record:
        try:
            try:
                return Record(record.position, self._encryption.keyring.open(_log_name(log), record.value))
            except UnknownDataKey:
                await self._encryption.read_keyring()
                return Record(record.position, self._encryption.keyring.open(_log_name(log), record.value))
        except Unsealable:
            if log == EVENTS or log.startswith(INBOX):  # it becomes a dead letter, and holds up nothing behind it
                return Record(record.position, _UNREADABLE + record.value)
            raise

    async def _records(self, log: str, records: list[Record]) -> list[Record]:
        return [await self._record(log, record) for record in records]

    async def get(self, key: str) -> Stored:
        return await self._stored(key, await self._port.get(key))

    async def scan(self, prefix: str) -> list[tuple[str, Stored]]:
        return [(key, await self._stored(key, stored)) for key, stored in await self._port.scan(prefix)]

    async def scan_page(self, span: Span) -> list[tuple[str, Stored]]:
        return [(key, await self._stored(key, stored)) for key, stored in await self._port.scan_page(span)]

    async def read(self, log: str, after: int = 0, limit: int | None = None) -> list[Record]:
        return await self._records(log, await self._port.read(log, after, limit))

    async def read_back(self, log: str, before: int | None, limit: int) -> list[Record]:
        return await self._records(log, await self._port.read_back(log, before, limit))

    async def read_page(self, log: str, after: int, limit: int, max_bytes: int) -> list[Record]:
        """The driver weighs sealed values, which may be larger or smaller. A caller takes a short page for the end."""
        page: list[Record] = []
        size = 0
        while True:
            sealed = await self._port.read_page(log, after, limit - len(page), max_bytes)
            for record in sealed:
                page.append(await self._record(log, record))
                size += len(page[-1].value)
                if size >= max_bytes:
                    return page
            if not sealed or len(page) >= limit or sum(len(record.value) for record in sealed) < max_bytes:
                return page
            after = page[-1].position

    async def last(self, log: str) -> Record | None:
        record = await self._port.last(log)
        return record and await self._record(log, record)

    async def last_of_each(self, logs: Sequence[str]) -> list[Record | None]:
        assert self._last_of_each
        lasts = zip(logs, await self._last_of_each(logs), strict=True)
        return [record and await self._record(log, record) for log, record in lasts]


class SealingBus(_Wrapper):
    _port: Bus

    def __init__(self, bus: Bus, encryption: "Encryption") -> None:
        super().__init__(bus)
        self._encryption = encryption

    def publish(self, topic: str, payload: bytes) -> None:
        self._port.publish(topic, payload and self._encryption.keyring.seal(f'notice "{topic}"', payload))

    @asynccontextmanager
    async def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> AsyncIterator[None]:
        encryption = self._encryption
        name = f'notice "{topic}"'
        backlog: list[bytes] = []  # in order, while the keyring is read again

        def hear(payload: bytes) -> None:
            if backlog:
                backlog.append(payload)
                return
            try:
                opened = payload and encryption.keyring.open(name, payload)
            except UnknownDataKey:
                backlog.append(payload)
                encryption.look_soon(then=catch_up)
            except Unsealable:
                pass  # any notice may be lost
            else:
                receive(opened)

        def catch_up() -> None:
            while backlog:
                payload = backlog.pop(0)
                with suppress(LedgerError):
                    receive(payload and encryption.keyring.open(name, payload))

        try:
            async with self._port.subscribe(topic, hear):
                yield
        finally:
            backlog.clear()


class SealingApp(_Wrapper):
    _port: AppDatabase

    def __init__(self, database: AppDatabase, encryption: "Encryption") -> None:
        super().__init__(database)
        self._encryption = encryption

    def _seal(self, key: str, value: bytes) -> bytes:
        return _ARMOURED + base64.b64encode(self._encryption.keyring.seal(_key_name(key), value))

    async def post(self, connection: Any, posted: bytes) -> None:
        self._encryption.look_if_due()
        await self._port.post(connection, self._seal(OUTBOX, posted))

    def keep(self, connection: Any, receipt: str, value: bytes | None) -> None:
        self._port.keep(connection, receipt, value and self._seal(receipt, value))


class SelectiveOutside(_Wrapper):
    """Other clients have no key, and any stream may keep what they are sent. So they get only the events named."""

    _port: Outside

    def __init__(self, outside: Outside, patterns: list[str]) -> None:
        super().__init__(outside)
        self._patterns = patterns

    async def publish(self, letters: Sequence[Letter]) -> dict[str, str]:
        wanted = [each for each in letters if any(matches(pattern, each.subject) for pattern in self._patterns)]
        return await self._port.publish(wanted) if wanted else {}
