"""The orders to load and unload that the ledger keeps, so that a worker which starts later agrees with the others."""

from contextlib import suppress

from .._storage._ledger import Batch, Ledger
from .._values import _json
from .._values._errors import Conflict
from .._values._records import PLUGINS


async def read_kept_orders(ledger: Ledger) -> dict[str, bool]:
    """For each plugin that has one, whether it is to be loaded."""
    stored = await ledger.get(PLUGINS)
    orders: dict[str, bool] = _json.decode(stored.value or b"{}", dict[str, bool])
    return orders


async def keep_order(ledger: Ledger, plugin: str, is_loaded: bool | None) -> bool | None:
    """None removes the plugin's order. Returns the one that it had."""
    while True:
        stored = await ledger.get(PLUGINS)
        orders: dict[str, bool] = _json.decode(stored.value or b"{}", dict[str, bool])
        earlier = orders.pop(plugin, None)
        if is_loaded is not None:
            orders[plugin] = is_loaded
        with suppress(Conflict):
            await ledger.commit(Batch(expect_keys={PLUGINS: stored.version}, puts={PLUGINS: _json.dumps(orders)}))
            return earlier
