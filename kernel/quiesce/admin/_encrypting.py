"""Rotating the key of an encrypted ledger, and converting a ledger where it is."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from .._core import connect
from .._kernel import Kernel, core_of
from .._storage._bus import Driver
from .._storage._ledger import Batch, Ledger
from .._storage._paging import Span
from .._storage._runtime import check_not_importing
from .._values import _json
from .._values._config import Config
from .._values._errors import Conflict, InvalidInput
from .._values._records import CONVERTING, FORMAT, FORMAT_KEY, IMPORTING, KEYRING, OUTBOX
from ._export import check_export, fill, refuse_workers, write_export
from ._sessions import until_gone
from ._workers import workers

if TYPE_CHECKING:
    from .._storage._encryption import Encryption, MasterKeys

_PAGE = 200
_KEPT = (FORMAT_KEY, IMPORTING, KEYRING)


class EncryptionStatus(msgspec.Struct, frozen=True):
    """Keys go by their ids. `key` opens the ledger, and a rotation would put the first of `configured` in its place."""

    key: str
    configured: list[str]
    data_keys: int
    lacking: list[str]  # the workers that do not have that first key


async def encryption_status(kernel: Kernel) -> EncryptionStatus | None:
    """None if the ledger is not encrypted."""
    encryption: Encryption | None = core_of(kernel).runtime.encryption
    if encryption is None:
        return None
    await encryption.read_keyring()
    configured = list(encryption.masters.now())
    lacking = [f"{each.host} pid {each.pid}" for each in await workers(kernel) if configured[0] not in each.key_ids]
    return EncryptionStatus(encryption.master_id, configured, len(encryption.keyring), lacking)


async def rotate_key(kernel: Kernel) -> None:
    """Make the first key of `[encryption]` the ledger's, and seal what is written from now on with a new data key."""
    status = await encryption_status(kernel)
    if status is None:
        raise InvalidInput("the ledger is not encrypted: set a key in [encryption]")
    if status.lacking:
        raise InvalidInput(
            f"these workers do not have the key {status.configured[0]} yet, so nothing is changed: "
            f"{', '.join(status.lacking)}"
        )
    await core_of(kernel).runtime.encryption.rotate()


async def encrypt(config: Config, path: str | os.PathLike[str]) -> int:
    """Encrypt all of a ledger anew, by way of an encrypted export at `path`. Stop all that uses it first.

    If it is interrupted, nothing opens the ledger until it has run again with the same file. Returns the number of keys
    and records.
    """
    from .._storage._encryption import Keyring, MasterKeys, encrypted

    masters = MasterKeys(config)
    path = Path(path)
    async with connect(config) as driver:
        ledger = driver.ledger
        mark = await ledger.get(IMPORTING)
        if not (mark.value or b"").startswith(CONVERTING):
            check_not_importing(mark)
            _refuse_existing(path)
            await _export(config, driver, masters, path)
        count, _ = check_export(path, masters)  # nothing is removed that could not be read back
        with path.open("rb") as file:
            own_mark = CONVERTING + hashlib.file_digest(file, "sha256").hexdigest().encode()
        if mark.value not in (None, own_mark):
            raise InvalidInput(
                f"the conversion that was interrupted wrote another file than {path.name}: give that one"
            )
        try:
            puts: dict[str, bytes | None] = {IMPORTING: own_mark, FORMAT_KEY: b"%d" % FORMAT}
            await ledger.commit(Batch(expect_keys={IMPORTING: mark.version}, puts=puts))
        except Conflict:
            raise InvalidInput("another conversion of this ledger has begun") from None
        await _empty(ledger)
        if (await ledger.get(KEYRING)).value is None:
            await ledger.commit(Batch(puts={KEYRING: _json.dumps(Keyring.new().wrap(masters.now()))}))
        async with encrypted(driver, masters, []) as sealing:
            # The earlier data keys stay. Without them, all that a client which was left running writes would be lost.
            await sealing.encryption.rotate()
            await fill(sealing.ledger, path, masters, can_publish=driver.outside is not None)
        for port in (ledger, driver.bus):
            scrub = getattr(port, "scrub", None)
            if scrub:  # a driver that can overwrite what has been deleted
                await scrub()
        await ledger.commit(Batch(puts={IMPORTING: None}))
    return count


def _refuse_existing(path: Path) -> None:
    """It may be all that is left of another ledger, whose conversion was interrupted."""
    if path.exists():
        raise InvalidInput(
            f"{path} exists, and this ledger has no conversion to finish. Give the name of a new file, "
            "in which the data is kept meanwhile."
        )


async def _export(config: Config, driver: Driver, masters: "MasterKeys", path: Path) -> None:
    is_encrypted = (await driver.ledger.get(KEYRING)).value is not None
    if not is_encrypted:
        config = Config({**config.data, "encryption": {}}, path=config.path)
    async with Kernel(config, role="client", driver=driver) as kernel:
        await refuse_workers(kernel)
        await write_export(core_of(kernel).runtime, path, masters)


async def _empty(ledger: Ledger) -> None:
    """The outbox stays, since an app may have added to it. What the export has of it is rewritten."""
    span = Span("", limit=_PAGE)
    while page := await ledger.scan_page(span):
        keys = [key for key, _ in page if key not in _KEPT and not key.startswith(OUTBOX)]
        await ledger.commit(Batch(puts=dict.fromkeys(keys)))
        span = span.past(page[-1][0], _PAGE)
    trims = []
    for log in await ledger.logs(""):
        last = await ledger.last(log)
        if last:
            trims.append((log, 0, last.position))
    for at in range(0, len(trims), _PAGE):
        await ledger.commit(Batch(trims=trims[at : at + _PAGE]))
    await until_gone(ledger, trims)
