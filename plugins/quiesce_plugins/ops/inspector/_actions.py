"""The record of who took each action in the console.

Each is kept in the order of time, under `console/actions/`. One that has a scope is also under that scope's keys, so
that a scope's are read, and erased, without a search. A record names its target and holds no text of a conversation.
"""

import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Literal

import anyio
import msgspec

from quiesce import InvalidInput, Kernel, Transaction
from quiesce.contracts.keys import Cleanup, scope_prefix

_ACTIONS = "console/actions"
_AT_ONCE = 100


class Action(msgspec.Struct):
    """The `outcome` stays "unknown" if the console or the ledger failed in between."""

    time: float
    by: str
    role: str
    action: str
    scope: str | None
    session: str | None
    target: str | None
    outcome: Literal["unknown", "done", "refused"] = "unknown"
    id: str = ""


def _key(scope: str | None, id: str) -> str:
    return f"{scope_prefix(scope)}{_ACTIONS}/{id}"


def _keys(action: Action) -> set[str]:
    return {_key(None, action.id), _key(action.scope, action.id)}


def _start_of_id(time: float) -> str:
    return f"{max(int(time * 1e6), 0):017}"


@asynccontextmanager
async def recording(kernel: Kernel, action: Action) -> AsyncIterator[Action]:
    """The record comes first, so that no failure can leave an action without one."""
    action.id = f"{_start_of_id(action.time)}-{uuid.uuid4().hex[:12]}"

    async def store(keys: Transaction) -> None:
        for key in _keys(action):
            keys.put(key, action)

    async def update(keys: Transaction) -> None:
        if await keys.get(_key(None, action.id)):  # or else it has been erased meanwhile
            await store(keys)

    await kernel.transact(store)
    try:
        yield action
    except InvalidInput:
        action.outcome = "refused"
        await kernel.transact(update)
        raise
    if action.outcome == "unknown":
        action.outcome = "done"
    await kernel.transact(update)


async def read_actions(kernel: Kernel, scopes: Collection[str] | None, before: str, limit: int) -> list[Action]:
    """Newest first, from before an id. None is for every scope."""
    found: list[Action] = []
    for scope in (None,) if scopes is None else scopes:
        end = _key(scope, before) if before else None
        found += (await kernel.scan(_key(scope, ""), type=Action, before=end, limit=limit, reverse=True)).values()
    return sorted(found, key=lambda action: action.id, reverse=True)[:limit]


async def erase_actions(kernel: Kernel, scope: str, cleanup: Cleanup) -> None:
    """The erasure itself removes the copies under the scope's keys, after this."""
    found = await kernel.scan(_key(scope, ""), type=Action)
    await cleanup.delete(*(_key(None, action.id) for action in found.values()))


class ActionsExpiry:
    kind = "actions"

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    async def expire_all(self, before: float) -> int:
        removed = 0
        end = _key(None, _start_of_id(before))
        while old := await self._kernel.scan(_ACTIONS, type=Action, before=end, limit=_AT_ONCE):
            await self._kernel.transact(partial(_delete, list(old.values())))
            removed += len(old)
            await anyio.sleep(0)
        return removed


async def _delete(actions: list[Action], keys: Transaction) -> None:
    for action in actions:
        for key in _keys(action):
            keys.delete(key)
