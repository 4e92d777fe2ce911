"""Batched calls that their turn has left, as by a cancel. No reply will say what they cost, and they may be billed."""

import logging

from quiesce import Kernel, LedgerError, Transaction, Usage
from quiesce.contracts.batches import Batcher

from ._accounts import Account, Amounts, spent
from ._books import Page


async def abandoned(kernel: Kernel, batcher: Batcher, account: Account, turn: str) -> Amounts:
    """Their estimates, in the measures that the account limits."""

    async def unfinished(keys: Transaction) -> list[str]:
        return await Page(keys, kernel.clock(), batcher).unfinished(account, turn)

    try:
        calls = await kernel.transact(unfinished)
        total = spent([Usage("", dict(await batcher.committed(call))) for call in calls])
    except LedgerError as error:  # which must not cost the turn its other counts
        logging.getLogger("quiesce").warning("a turn's batched calls cannot be looked up for its budgets: %s", error)
        return {}
    return {measure: total[measure] for measure in account.limits if total[measure]}
