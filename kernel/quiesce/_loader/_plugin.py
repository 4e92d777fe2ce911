"""One running version of a plugin. It owns one exit stack, and unloading is that stack unwinding."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Protocol

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from .._mounts._hooks import Hook, Hooks
from .._mounts._mount import Mount, contract_of
from .._storage._runtime import Latch, Signal, background, logger
from .._values._errors import PluginError, locate
from .._values._trigger import Trigger
from ._definition import Definition, hook_signature
from ._inject import Need, Signature
from ._marks import marks_of


class Table(Protocol):
    def check_free(self, plugin: "Plugin", mount: Mount) -> None: ...
    def touch(self, plugin: "Plugin") -> None: ...


def choose(need: Need, offered: Mapping[str, Any]) -> Any:
    """Pick among the services of one contract, by name if there are several."""
    if need.many == "all":
        return list(offered.values())
    if need.parameter in offered:
        return offered[need.parameter]
    if len(offered) > 1:
        raise PluginError(f'several services are a {need.contract}: name "{need.parameter}" after one of {[*offered]}')
    if not offered and need.many == "one":
        raise PluginError(f'it needs a {need.contract} for "{need.parameter}", and nothing provides one')
    return next(iter(offered.values()), None)


class Plugin:
    """What a plugin's own functions can ask for by type, to mount things and start tasks while it runs."""

    def __init__(
        self,
        definition: Definition,
        signatures: Mapping[Any, Signature],
        table: Table,
        offered: Iterable[Mount],
        contracts: set[str],
        inputs: Any,
    ) -> None:
        self.name = definition.name
        self._definition = definition
        self._signatures = signatures
        self._table = table
        self._offered = [*offered, Mount("plugin", contract_of(Plugin), self.name, self)]
        self._contracts = contracts
        self._inputs = inputs  # while these stay equal, so can this version
        self._mounts: dict[tuple[str, str], Mount] = {}
        self._hooks: list[Hook] = []
        self._error: BaseException | None = None
        self._ready, self._published, self._drained, self._closed = (Latch() for _ in range(4))
        self._scope = anyio.CancelScope(shield=True)
        self._tasks: TaskGroup | None = None
        self._task_scopes: list[anyio.CancelScope] = []
        self._task_ended = Signal()
        self._started = self._retired = False

    def mount(
        self, service: Any, *, name: str | None = None, contract: type | None = None, fallback: bool = False
    ) -> Callable[[], None]:
        """Mount a `Tool`, `Handler`, `Trigger`, marked function or any other service, and return the undo.

        A `fallback` is used only while no other plugin mounts the same name. A `@hookimpl` function can be mounted
        only while the plugin starts, and stays for as long as this version does.
        """
        if hasattr(service, "quiesce_impl"):
            if self._started:
                raise PluginError(f'the hook "{service.__name__}" must be mounted while its plugin starts')
            Hooks([hook := self._hook(service)])
            self._hooks.append(hook)
            return lambda: None
        services = self._from_marks(service) if marks_of(service) else [service]
        mounts = [
            Mount(name or each.name, contract_of(contract or type(each)), self.name, each, fallback)
            for each in services
        ]
        for mount in mounts:
            self._add(mount)

        def unmount() -> None:
            for mount in mounts:
                if self._mounts.get((mount.contract, mount.name)) is mount:
                    del self._mounts[mount.contract, mount.name]
            self._table.touch(self)

        return unmount

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Run a background task from when this version goes live until it is replaced or unloaded."""
        if self._tasks and not self._retired:
            self._task_scopes.append(scope := anyio.CancelScope())
            self._tasks.start_soon(self._run_task, scope, function, args)

    async def _run_task(self, scope: anyio.CancelScope, function: Callable[..., Awaitable[object]], args: Any) -> None:
        try:
            with scope:
                await self._published.wait()
                await function(*args)
        except (Exception, SystemExit) as error:
            self._error = error
            logger.error('a task of plugin "%s" failed: %s', self.name, locate(error))
        finally:
            self._task_scopes.remove(scope)
            self._task_ended.fire()

    def _add(self, mount: Mount) -> None:
        if (mount.contract, mount.name) in self._mounts:
            raise PluginError(f'it mounts "{mount.name}" twice')
        self._table.check_free(self, mount)
        self._mounts[mount.contract, mount.name] = mount
        self._table.touch(self)

    def _services(self, signature: Signature) -> dict[str, Any]:
        return {
            need.parameter: choose(need, {m.name: m.service for m in self._offered if m.contract == need.contract})
            for need in signature.needs
        }

    def _from_marks(self, function: Any) -> list[Any]:
        signature = self._signatures.get(function) or Signature(function, self._contracts)
        services, marks = self._services(signature), marks_of(function)
        made: list[Any] = [signature.tool(services, **mark.options) for mark in marks if mark.kind == "tool"]
        triggers = [mark.options for mark in marks if mark.kind == "trigger"]
        options = next((mark.options for mark in marks if mark.kind == "handler"), None)
        if triggers or options:
            name = (options or {}).get("name") or f"{self.name}.{function.__name__}"
            made.append(signature.handler(services, **{**(options or {}), "name": name}))
            for fields in triggers:
                default = name if len(triggers) == 1 else f"{name}:{fields['subject']}"
                made.append(Trigger(**{**fields, "name": fields["name"] or default, "handler": name}))
        return made

    def _hook(self, function: Any) -> Hook:
        signature = self._signatures.get(function) or hook_signature(function, self._contracts)
        run = functools.partial(function, **self._services(signature))
        return Hook(self.name, function.__name__, [*signature.arguments], function.quiesce_impl, run)

    async def _enter(self, stack: AsyncExitStack, function: Any) -> Any:
        signature = self._signatures[function]
        signature.refuse_arguments()
        services = self._services(signature)
        if inspect.isasyncgenfunction(function):
            return await stack.enter_async_context(asynccontextmanager(function)(**services))
        if inspect.isgeneratorfunction(function):
            return stack.enter_context(contextmanager(function)(**services))
        result = function(**services)
        return await result if inspect.isawaitable(result) else result

    async def _start(self, stack: AsyncExitStack) -> None:
        supplied = {mount.contract for mount in self._offered if not mount.plugin}  # the application's win
        waiting = {f: contract for f, contract in self._definition.provides.items() if contract not in supplied}
        while waiting:
            needs = {f: {need.contract for need in self._signatures[f].needs} for f in waiting}
            function: Any = next(
                (f for f in waiting if not needs[f] & {c for g, c in waiting.items() if g is not f}), None
            )
            if function is None:
                raise PluginError(f"these providers need each other: {', '.join(f.__name__ for f in waiting)}")
            mount = Mount(function.__name__, waiting.pop(function), self.name, await self._enter(stack, function))
            self._add(mount)
            self._offered.append(mount)
        for function in self._definition.marked("tool", "handler", "trigger"):
            self.mount(function)
        self._hooks += map(self._hook, self._definition.hooks)
        Hooks(self._hooks)  # raises if one is invalid
        for function in self._definition.marked("lifespan"):
            await self._enter(stack, function)

    async def _live(self) -> None:
        """The task that owns the plugin's resources. Only the host ends it, so they close in order whatever happens."""
        try:
            with self._scope:
                async with background() as self._tasks, AsyncExitStack() as stack:
                    try:
                        await self._start(stack)
                        self._started = True
                    except (Exception, SystemExit) as error:
                        self._error = error  # not raised through the stack, so that code after a yield still runs
                    else:
                        self._ready.set()
                        await self._drained.wait()
        except BaseException as error:
            self._error = self._error if not self._started and self._error else error
            if self._started:
                logger.error('plugin "%s" failed: %s', self.name, locate(error))
        finally:
            self._retired = True
            self._ready.set()
            self._closed.set()

    async def _close(self, patience: float) -> None:
        with anyio.move_on_after(patience):
            await self._retire()
            self._drained.set()
            await (self._closed.wait() if self._ready.is_set else anyio.lowlevel.checkpoint())
        self._scope.cancel()

    async def _retire(self) -> None:
        """End the background tasks. Resources stay open for the turns that pinned them."""
        self._retired = True
        for scope in self._task_scopes:
            scope.cancel()
        while self._task_scopes:
            await self._task_ended.next.wait()
