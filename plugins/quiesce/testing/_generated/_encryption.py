"""Encryption changes no outcome, through rotations at any step, and the store sees no value as it is."""

import base64
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from random import Random

import anyio

from quiesce import Config, InvalidInput, admin
from quiesce.drivers import Driver

from .._application import action
from .._inside import with_a_key
from .._story import LEASE
from ._jobs import Part

_PLAIN_KEYS = ("format", "importing", "keyring")


def _new_key(chance: Random) -> str:
    return base64.b64encode(chance.randbytes(32)).decode()


class Encryption(Part):
    def __init__(self) -> None:
        self._keys = [_new_key(Random(0))]

    @cached_property
    def _file(self) -> Path:
        return self.story.folder / "keys"

    def open_store(self, opening: AbstractAsyncContextManager[Driver]) -> AbstractAsyncContextManager[Driver]:
        self._file.write_text(" ".join(self._keys))
        config = Config({"secrets": {"keys": {"file": str(self._file)}}, "encryption": {"key": "${keys}"}})
        return with_a_key(self._watched(opening), config)

    @asynccontextmanager
    async def _watched(self, opening: AbstractAsyncContextManager[Driver]) -> AsyncIterator[Driver]:
        async with opening as driver:
            yield driver
            ledger = driver.ledger
            values = [(key, stored.value or b"") for key, stored in await ledger.scan("") if key not in _PLAIN_KEYS]
            for log in await ledger.logs(""):
                values += [(log, record.value) for record in await ledger.read(log)]
            for name, value in values:
                with suppress(UnicodeDecodeError):
                    self.story.fail("encrypted", f'the store can read "{name}": {value.decode():.80}')

    @action(2)
    async def rotate(self, chance: Random, target: str) -> None:
        self._keys.insert(0, _new_key(chance))
        self._file.write_text(" ".join(self._keys))
        for _ in range(3):
            with suppress(InvalidInput):  # a worker has yet to say that it has the key
                await admin.rotate_key(self.story.kernel)
                self.story.tell("the key is rotated")
                return
            await anyio.sleep(LEASE / 2)
