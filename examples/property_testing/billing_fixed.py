"""The fix. A rerun made a new key, so the provider saw a new charge. The key must come from what is paid for.

`turn.idempotency_key` would survive a crash, but not a cancel after the charge followed by the same order again.
"""

from billing import bill
from payments import Payments

from quiesce import tool

__all__ = ["bill"]


@tool(effect="idempotent")
async def charge(order: str, payments: Payments) -> None:
    """Charge for an order."""
    await payments.charge(order, idempotency_key=f"order-{order}")
