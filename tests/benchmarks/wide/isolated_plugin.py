"""A tool that needs no other plugin's service, so that it can run in a process of its own."""

from quiesce import tool


@tool(effect="none")
async def triple(number: int) -> int:
    """Triple a number."""
    return 3 * number
