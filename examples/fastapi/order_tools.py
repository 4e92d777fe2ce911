"""A plugin that uses a service of the app."""

from quiesce import CallError, tool


class Orders:
    """Stands in for the app's database."""

    def __init__(self, statuses: dict[str, str]) -> None:
        self.statuses = statuses


@tool(effect="none")
async def order_status(order: str, orders: Orders) -> str:
    """Say where an order is."""
    if order not in orders.statuses:
        raise CallError(f"there is no order {order}")
    return orders.statuses[order]
