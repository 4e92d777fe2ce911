"""The connections of one version of the plugin: one to each server, and one for each scope with a login of its own."""

import importlib
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from quiesce import Config, Kernel, Plugin
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.tools import Schemas

from ._logins import ServerLogins
from ._settings import Server

if TYPE_CHECKING:
    from ._connection import Connection
    from ._pending import Pending

_IDLE = 300.0  # seconds after which a scope's connection is closed
_HELD = 1000
_TO_SAY_SO = 0.05


class Servers:
    def __init__(
        self, kernel: Kernel, config: Config, wanted: dict[str, Server], key: str, secrets: Secrets, tasks: TaskGroup
    ) -> None:
        self.logins = ServerLogins(kernel, config, wanted, key, secrets)
        self.shared: dict[str, Connection] = {}
        self._root = config.root
        self._wanted = wanted
        self._secrets = secrets
        self._tasks = tasks
        self._scoped: dict[tuple[str, str], Connection] = {}
        self._held: dict[str, Pending] = {}

    async def connect(self, plugin: Plugin, schemas: Schemas) -> None:
        await anyio.to_thread.run_sync(importlib.import_module, "mcp")  # leases must be renewed meanwhile
        from ._mounting import Mounter

        self.shared = {name: self._new(name, None) for name in self._wanted}
        mounter = Mounter(plugin, schemas, self)
        for connection in self.shared.values():
            self._tasks.start_soon(connection.keep, mounter.remount)
        for connection in self.shared.values():
            await connection.tried.wait()

    def connection(self, name: str, scope: str | None) -> "Connection":
        if scope is None or not self._wanted[name].oauth.per_scope:
            return self.shared[name]
        if (name, scope) not in self._scoped:
            self._scoped[name, scope] = self._new(name, scope)
            self.start(self._keep_while_used, name, scope)
        self._scoped[name, scope].used_at = anyio.current_time()
        return self._scoped[name, scope]

    def start(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """A task that is no turn's. One that inherited a turn's context would keep that turn from parking."""
        Context().run(self._tasks.start_soon, function, *args)

    def hold(self, call: str, pending: "Pending") -> None:
        """Keep a request whose server waits for an answer, in case the turn goes on in this worker."""
        self._held[call] = pending
        if len(self._held) > _HELD:
            self._held.pop(next(iter(self._held))).cancel()

    def take(self, call: str) -> "Pending | None":
        return self._held.pop(call, None)

    async def release(self) -> None:
        """Withdraw the held requests while their servers can still be told."""
        if self._held:
            while self._held:
                self._held.popitem()[1].cancel()
            await anyio.sleep(_TO_SAY_SO)

    def _new(self, name: str, scope: str | None) -> "Connection":
        from ._connection import Connection
        from ._transport import Line

        server = self._wanted[name]
        return Connection(name, server, Line(name, server, self._root, self._secrets, self.logins, scope))

    async def _keep_while_used(self, name: str, scope: str) -> None:
        connection = self._scoped[name, scope]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connection.keep, lambda: None)
            while connection.in_flight or anyio.current_time() < connection.used_at + _IDLE:
                await anyio.sleep(_IDLE / 10)
            del self._scoped[name, scope]
            tasks.cancel_scope.cancel()
