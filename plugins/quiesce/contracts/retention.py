"""How a plugin lets what it keeps expire."""

from typing import Protocol

__all__ = ["Expiry", "LedgerExpiry"]


class Expiry(Protocol):
    """Provide one, and `[retention]` takes an age under the key `kind`."""

    kind: str

    async def expire(self, session: str, scope: str | None, before: float) -> int:
        """Remove what was stored before a time, and say how many. Each sweep asks of every session, so look cheaply."""


class LedgerExpiry(Protocol):
    """As `Expiry`, for what belongs to no session, or outlasts its own."""

    kind: str

    async def expire_all(self, before: float) -> int:
        """Remove what was stored before a time, and say how many. Each sweep asks once."""
