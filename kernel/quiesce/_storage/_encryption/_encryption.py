"""One process's copy of a ledger's keyring, which follows rotations."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import cast

import msgspec

from ..._values import _json
from ..._values._errors import Conflict, LedgerError
from ..._values._records import FORMAT, FORMAT_KEY, IMPORTING, KEYRING
from .._bus import Driver
from .._ledger import Batch, Ledger
from .._paging import Span
from .._runtime import check_not_importing, logger
from .._waking import Signal, background
from ._keyring import Keyring, WrappedKeys
from ._master_keys import MasterKeys
from ._ports import SealingApp, SealingBus, SealingLedger, SelectiveOutside

_LOOK_EVERY = 5.0  # seconds, for a rotation, while the process writes


class Encryption:
    def __init__(self, ledger: Ledger, masters: MasterKeys) -> None:
        self.masters = masters
        self.keyring = Keyring([])
        self.master_id = ""  # of the key that wraps the keyring
        self._ledger = ledger  # the driver's own
        self._loop = asyncio.get_running_loop()
        self._looked_at = self._loop.time()
        self._is_wanted = False
        self._wanted = Signal()
        self._afterwards: list[Callable[[], None]] = []

    async def read_keyring(self) -> int:
        """Returns the version of its key."""
        stored = await self._ledger.get(KEYRING)
        if stored.value is None:
            raise LedgerError("the ledger's keyring has gone: restore a backup")
        wrapped = _json.decode(stored.value, WrappedKeys)
        if len(wrapped.keys) > len(self.keyring):  # two reads may end in either order
            self.keyring = Keyring.unwrap(wrapped, self.masters.now(), "the ledger")
            self.master_id = wrapped.master
        return stored.version

    async def rotate(self) -> None:
        """Wrap the data keys with the newest master key, and add one for all that is written from now on."""
        while True:
            version = await self.read_keyring()
            rotated = _json.dumps(self.keyring.with_a_new_key().wrap(self.masters.now()))
            with suppress(Conflict):
                await self._ledger.commit(Batch(expect_keys={KEYRING: version}, puts={KEYRING: rotated}))
                await self.read_keyring()
                return

    def around_copy(self, copy: Driver) -> Driver:
        """A snapshot of the ledger, with its values opened."""
        ledger = SealingLedger(copy.ledger, self, copy.last_of_each)
        return Driver(cast(Ledger, ledger), copy.bus, last_of_each=ledger.last_of_each if copy.last_of_each else None)

    def look_if_due(self) -> None:
        """In the background, so that no commit is overtaken while it waits."""
        if self._loop.time() - self._looked_at > _LOOK_EVERY:
            self.look_soon()

    def look_soon(self, then: Callable[[], None] | None = None) -> None:
        self._looked_at = self._loop.time()
        self._afterwards += [then] if then else []
        self._is_wanted = True
        self._wanted.fire()

    async def keep_looking(self) -> None:
        while True:
            if not self._is_wanted:
                await self._wanted.next.wait()
            self._is_wanted = False
            afterwards = self._afterwards
            self._afterwards = []
            try:
                await self.read_keyring()
            except LedgerError as error:
                logger.warning("cannot look for a rotation of keys: %s", error)
            for then in afterwards:
                then()


@asynccontextmanager
async def encrypted(driver: Driver, masters: MasterKeys, publish: list[str]) -> AsyncIterator[Driver]:
    """An empty ledger gets a keyring. Any other must have one that `masters` opens, or it is left as it is."""
    encryption = Encryption(driver.ledger, masters)
    await _ensure_keyring(driver.ledger, masters)
    await encryption.read_keyring()
    ledger = SealingLedger(driver.ledger, encryption, driver.last_of_each)
    async with background() as tasks:
        tasks.start_soon(encryption.keep_looking)
        yield msgspec.structs.replace(
            driver,
            ledger=ledger,
            bus=SealingBus(driver.bus, encryption),
            outside=driver.outside and SelectiveOutside(driver.outside, publish),
            app_database=driver.app_database and SealingApp(driver.app_database, encryption),
            last_of_each=ledger.last_of_each if driver.last_of_each else None,
            encryption=encryption,
        )


async def _ensure_keyring(ledger: Ledger, masters: MasterKeys) -> None:
    while True:
        format = await ledger.get(FORMAT_KEY)
        keyring = await ledger.get(KEYRING)
        if keyring.value is not None:
            return
        if int(format.value or 0) <= FORMAT and await _is_empty(ledger):
            # The format is written too, so that a process without a key cannot make this ledger at the same time.
            batch = Batch(expect_keys={FORMAT_KEY: format.version, KEYRING: keyring.version})
            batch.puts[FORMAT_KEY] = b"%d" % FORMAT
            batch.puts[KEYRING] = _json.dumps(Keyring.new().wrap(masters.now()))
            with suppress(Conflict):
                await ledger.commit(batch)
        elif (await ledger.get(KEYRING)).value is None:  # or another process has just made it
            check_not_importing(await ledger.get(IMPORTING))
            raise LedgerError(
                "[encryption] has a key, and the ledger is not encrypted. "
                "Stop all that uses it, and run `quiesce encryption convert FILE`."
            )


async def _is_empty(ledger: Ledger) -> bool:
    keys = await ledger.scan_page(Span("", limit=2))
    return all(key == FORMAT_KEY for key, _ in keys) and not await ledger.logs_page(Span("", limit=1))
