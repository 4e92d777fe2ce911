from quiesce import tool


@tool(effect="none")
async def order_status(order: str) -> str:
    """Look up where an order is."""
    return "shipped"


@tool
async def refund(order: str) -> str:
    """Give the money back for an order."""
    raise RuntimeError("this would move real money, and `quiesce eval` never runs it")
