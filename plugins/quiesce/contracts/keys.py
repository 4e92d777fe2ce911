"""Where plugins keep things among the ledger's keys. All that belongs to one scope is under `scopes/SCOPE/`."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from quiesce import Event
from quiesce.lowlevel import scope_prefix, segment

__all__ = ["Cleanup", "scope_prefix", "segment"]

# Saved programs are the exception: every worker mounts them all, so a scope's are under `PROGRAMS/scopes/SCOPE/`.
PROGRAMS = "compose/programs"
PROGRAMS_CHANGED = "compose/changed"  # a value that changes when they do


class Cleanup(Protocol):
    """What the hooks `delete_session` and `erase_scope` are given, to remove their plugin's keys at once."""

    async def drop(self, collection: str) -> None:
        """Delete every key under `collection/`."""

    async def delete(self, *keys: str) -> None: ...

    async def put(self, key: str, value: Any) -> None:
        """Rewrite a key that is shared with others. An erasure then does not report it as kept."""

    def owns(self, event: Event) -> bool:
        """In an erasure, whether an event is the scope's. A plugin that keeps copies of events asks this of each."""

    async def drop_events(self, where: Callable[[Event], bool], sessions: Collection[str]) -> None:
        """In an erasure, name more events as the scope's. Its events then go from these shared `sessions` too."""


def recordings(session: str, scope: str | None) -> str:
    """The collection that holds the recordings of a session's turns."""
    return f"{scope_prefix(scope)}recordings/{segment(session)}"
