"""Asking plugins to remove what they keep of a session or a scope."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from .._core import Core
from .._loader import _source
from .._loader._definition import Definition
from .._loader._host import Host
from .._mounts._hooks import Hooks
from .._storage._runtime import Runtime, logger
from .._storage._state import Reads, Writes, check_collection, commit_state, read_cells, write_key
from .._storage._waking import background
from .._values import _json
from .._values._errors import InvalidInput
from .._values._event import Event
from .._values._keys import endings_of
from .._values._records import NULL

PAGE = 200


class Cleaner:
    """The `Cleanup` that the hooks are given."""

    def __init__(self, runtime: Runtime) -> None:
        self.dropped = 0
        self.rewritten: set[str] = set()
        self.claims: list[Callable[[Event], bool]] = []
        self.shared_sessions: set[str] = set()
        self.belongs: Callable[[Event], bool] = lambda event: False
        self._runtime = runtime

    async def forget_session(self, hooks: Hooks, session: str, scope: str | None) -> None:
        """Remove what the plugins and the kernel keep of a session outside its logs."""
        await hooks.run_each("delete_session", session=session, scope=scope, cleanup=self)
        await self.drop(endings_of(session, scope))

    async def drop(self, collection: str) -> None:
        cells = await read_cells(self._runtime.ledger, check_collection(collection))
        await self.delete(*(key for key, cell in cells.items() if cell.value))

    async def delete(self, *keys: str) -> None:
        for at in range(0, len(keys), PAGE):
            writes: Writes = {key: [("delete", NULL)] for key in keys[at : at + PAGE]}
            await commit_state(self._runtime, self._runtime.commit, Reads(self._runtime.ledger), writes)
        self.dropped += len(keys)

    async def put(self, key: str, value: Any) -> None:
        await write_key(self._runtime, key, ("put", msgspec.Raw(_json.encode(value, f'the value of "{key}"'))))
        self.rewritten.add(key)

    def owns(self, event: Event) -> bool:
        return self.belongs(event)

    async def drop_events(self, where: Callable[[Event], bool], sessions: Collection[str]) -> None:
        self.claims.append(where)
        self.shared_sessions.update(sessions)


@asynccontextmanager
async def cleanup_hooks(core: Core) -> AsyncIterator[Hooks]:
    """The kernel's hooks. A client has loaded no plugin, so it starts those that clean up, for just that long."""
    if core.role != "client":
        yield core.host.table.hooks
        return
    try:
        sources = list(core.roster.wanted(core.host.config).values())
    except InvalidInput as error:
        logger.warning("only the installed plugins will remove what they keep, since %s", error)
        sources = _source.installed()
    async with background() as tasks:
        host = Host(tasks, core.host.config, core.services)
        try:
            await host.change(sources, excusable=lambda source, definition: True, only=_cleans_up)
            yield host.table.hooks
        finally:
            await host.close()


def _cleans_up(definition: Definition) -> bool:
    names = {hook.quiesce_impl.get("specname") or hook.__name__ for hook in definition.hooks}
    return bool(names & {"delete_session", "erase_scope"})
