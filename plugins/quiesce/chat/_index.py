"""A scope's conversations, as keys of the ledger: each one by its id, and again by when it was last used."""

from collections.abc import Callable
from typing import Any

import msgspec

from quiesce import InvalidInput, Kernel, Transaction
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.lowlevel import check_name


class NotFound(InvalidInput):
    """There is no such conversation, message or question in this scope."""


class Conversation(msgspec.Struct, frozen=True, kw_only=True):
    """`agent` is the one that was last asked. It may have handed the conversation to another."""

    id: str
    session: str
    agent: str
    title: str = ""
    metadata: dict[str, Any] = {}
    created: float
    updated: float
    nonce: str  # keeps its messages' ids apart from those of a deleted conversation with the same id
    deleting: bool = False  # it stays on the list until its sessions have gone
    format: int = 1


class Page(msgspec.Struct, frozen=True):
    """Give `next` as `after` to read on. It is None on the last page."""

    conversations: list[Conversation]
    next: str | None


class Index:
    def __init__(self, kernel: Kernel, scope: str | None) -> None:
        self._kernel = kernel
        self._root = f"{scope_prefix(scope)}conversations"

    async def get(self, id: str) -> Conversation | None:
        return await self._at(segment(id))

    async def of_session(self, session: str) -> Conversation | None:
        for name in {session.rpartition("/")[2], segment(session)} - {""}:  # as it was made, or adopted
            found = await self._at(name)
            if found and found.session == session:
                return found
        return None

    async def page(self, limit: int, after: str | None) -> Page:
        recent = f"{self._root}/recent"
        before = f"{recent}/{check_name(after, 'a place in the list')}" if after else None
        found = await self._kernel.scan(recent, type=Conversation, before=before, limit=limit + 1, reverse=True)
        conversations = [*found.values()][:limit]
        return Page(conversations, _place(conversations[-1]) if len(found) > limit else None)

    async def change(self, id: str, to: Callable[[Conversation | None], Conversation | None]) -> Conversation | None:
        """Replace a conversation and its place in the list in one commit, whoever else changes it meanwhile."""
        key = f"{self._root}/all/{segment(id)}"

        async def replace(keys: Transaction) -> Conversation | None:
            old = await keys.get(key, type=Conversation)
            new = to(old)
            if new == old:
                return new
            if old:
                keys.delete(f"{self._root}/recent/{_place(old)}")
            if new:
                keys.put(f"{self._root}/recent/{_place(new)}", new)
                keys.put(key, new)
            else:
                keys.delete(key)
                keys.delete(self._delivery(id))
            return new

        return await self._kernel.transact(replace)

    async def delivered(self, id: str) -> str | None:
        """The last reply that was streamed to its end, to the client that asked for it."""
        reply: str | None = await self._kernel.get(self._delivery(id))
        return reply

    async def note_delivered(self, id: str, reply: str) -> None:
        await self._kernel.put(self._delivery(id), reply)

    async def _at(self, name: str) -> Conversation | None:
        found: Conversation | None = await self._kernel.get(f"{self._root}/all/{name}", type=Conversation)
        return found

    def _delivery(self, id: str) -> str:
        return f"{self._root}/delivered/{segment(id)}"


def _place(conversation: Conversation) -> str:
    return f"{conversation.updated:017.6f}-{conversation.nonce}"
