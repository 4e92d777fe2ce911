"""How a plugin lets what it keeps of a session expire."""

from typing import Protocol

__all__ = ["Expiry"]


class Expiry(Protocol):
    """Provide one, and `[retention]` takes an age under the key `kind`."""

    kind: str

    async def expire(self, session: str, scope: str | None, before: float) -> int:
        """Remove what was stored before a time, and say how many. Each sweep asks of every session, so look cheaply."""
