"""What a source of events tells those who watch the deployment."""

from typing import Protocol

__all__ = ["Lag"]


class Lag(Protocol):
    """Mount one under the name of each source that leaves a backlog elsewhere, as in a broker."""

    async def lag(self) -> int | None:
        """How many messages are yet to be taken in, by any worker. None if that is not known."""
