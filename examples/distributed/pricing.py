"""Loaded by one worker only, and called by all."""

from quiesce import CallError, tool

_CENTS = {"tea": 350, "scone": 425, "soup": 780}


@tool(effect="none")
async def price(item: str) -> int:
    """The price of an item, in cents."""
    if item not in _CENTS:
        raise CallError(f"we do not sell {item}", retry=False)
    return _CENTS[item]
