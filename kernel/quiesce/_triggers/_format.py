"""The format of a ledger, and the migration from an earlier one. It is here because it waits for other workers.

Format 2 gives new journal entries a meaning that the code for format 1 would misread. All that format 1 stored is
still read as it stands, so the migration rewrites no record. It only raises the key `format`, which makes that code
refuse the ledger.
"""

from contextlib import suppress

import anyio

from .._storage._first_write import check_not_encrypted
from .._storage._ledger import Batch
from .._storage._runtime import Runtime, check_not_importing, logger
from .._values._errors import Conflict, LedgerError
from .._values._records import FORMAT, FORMAT_KEY, IMPORTING
from ._workers import Worker, is_alive, read_workers

_LONGEST_WAIT = 60.0  # seconds, for the heartbeat of a worker that was killed to run out


async def check_format(runtime: Runtime, *, upgrade: bool) -> None:
    """Mark a new ledger, and refuse one that this code cannot use.

    Only a kernel that runs turns needs to `upgrade`. So looking at a ledger never shuts out the workers that it has.
    """
    check_not_importing(await runtime.ledger.get(IMPORTING))
    await _check_number(runtime, upgrade=upgrade)
    # After the format, which a new ledger gets together with any keyring.
    if runtime.encryption is None:
        await check_not_encrypted(runtime.ledger)


async def _check_number(runtime: Runtime, *, upgrade: bool) -> None:
    ledger = runtime.ledger
    while True:
        stored = await ledger.get(FORMAT_KEY)
        if stored.value is not None:
            found = int(stored.value)
            if found > FORMAT:
                raise LedgerError(
                    f"the ledger holds format {found}, and this quiesce reads up to {FORMAT}: upgrade quiesce"
                )
            if found == FORMAT or not upgrade:
                return
            await _wait_for_earlier_workers(runtime, found)
        with suppress(Conflict):  # another kernel has just done it
            await ledger.commit(Batch(expect_keys={FORMAT_KEY: stored.version}, puts={FORMAT_KEY: b"%d" % FORMAT}))
            if stored.value is not None:
                logger.info("the ledger is upgraded from format %d to format %d", int(stored.value), FORMAT)
            return


async def _wait_for_earlier_workers(runtime: Runtime, found: int) -> None:
    """A worker checks the format only as it starts, so none may be running when the format rises."""
    running = await _running_workers(runtime, found)
    if running:  # one that was just killed seems alive until its heartbeat runs out
        left = max(worker.until for worker in running) - runtime.clock()
        await anyio.sleep(min(left + 0.1, _LONGEST_WAIT))
        running = await _running_workers(runtime, found)
    if running:
        names = ", ".join(f"{worker.host} pid {worker.pid}" for worker in running)
        raise LedgerError(
            f"the ledger must be upgraded from format {found} to {FORMAT}, and workers of an earlier quiesce still "
            f"use it. Stop them first: {names}"
        )


async def _running_workers(runtime: Runtime, found: int) -> list[Worker]:
    workers = await read_workers(runtime.ledger)
    # The format is read second. If it has risen, these may be new workers, one of which has upgraded the ledger.
    if (await runtime.ledger.get(FORMAT_KEY)).value != b"%d" % found:
        return []
    return [worker for worker in workers if is_alive(worker, runtime)]
