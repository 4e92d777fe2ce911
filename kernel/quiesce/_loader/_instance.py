"""One running version of a plugin. It owns one exit stack, and unloading is that stack unwinding."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Protocol

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from .._mounts._hooks import Hook, Hooks, bind_hook
from .._mounts._marked import marks_of, note_handler
from .._mounts._mount import Mount, contract_of
from .._storage._runtime import logger
from .._storage._waking import Latch, background, task_owner
from .._values._errors import PluginError, locate
from .._values._subject import check_templates
from .._values._trigger import Trigger
from ._definition import Definition, hook_signature
from ._inject import Need, Signature, Signatures
from ._plugin import Plugin
from ._tasks import Tasks


class Host(Protocol):
    def around_thread(self, name: str) -> AbstractContextManager[None]: ...
    def check_free(self, plugin: "Instance", mount: Mount) -> None: ...
    def touch(self, plugin: "Instance") -> None: ...
    async def redact(self, text: str) -> str: ...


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


class Instance:
    def __init__(
        self,
        definition: Definition,
        signatures: Signatures,
        host: Host,
        offered: Iterable[Mount],
        contracts: set[str],
        is_configured: bool,
    ) -> None:
        self.name = definition.name
        self.definition = definition
        self.inputs: Any = None  # while these stay equal, so can this version
        self.mounts: dict[tuple[str, str], Mount] = {}
        self.hooks: list[Hook] = []
        self.error: BaseException | None = None
        self.published = Latch()
        self.closed = Latch()
        self.signatures = signatures
        self._host = host
        self.tasks = Tasks(self.name, self.published, host.redact)
        handle = Plugin(self.name, is_configured, self.mount, self.tasks.spawn, self.tasks.report)
        self._offered = [*offered, Mount("plugin", contract_of(Plugin), self.name, handle)]
        self._contracts = contracts
        self._ready = Latch()
        self._drained = Latch()
        self._cancel_scope = anyio.CancelScope(shield=True)
        self._started = False

    def mount(
        self, service: Any, name: str | None = None, contract: type | None = None, fallback: bool = False
    ) -> Callable[[], None]:
        if hasattr(service, "quiesce_impl"):
            if self._started:
                raise PluginError(f'the hook "{service.__name__}" must be mounted while its plugin starts')
            hook = self._hook(service)
            Hooks([hook])  # raises if it is invalid
            self.hooks.append(hook)
            return lambda: None
        for mark in marks_of(service):
            self.definition.unreached.pop(id(mark), None)
        services = self._from_marks(service) if marks_of(service) else [service]
        if self.definition.source.wrap:
            services = [*map(self.definition.source.wrap, services)]
        mounts = [
            Mount(name or each.name, contract_of(contract or type(each)), self.name, each, fallback)
            for each in services
        ]
        for mount in mounts:
            self._add(mount)

        def unmount() -> None:
            for mount in mounts:
                if self.mounts.get((mount.contract, mount.name)) is mount:
                    del self.mounts[mount.contract, mount.name]
            self._host.touch(self)

        return unmount

    def _add(self, mount: Mount) -> None:
        if (mount.contract, mount.name) in self.mounts:
            raise PluginError(f'it mounts "{mount.name}" twice')
        self._host.check_free(self, mount)
        self.mounts[mount.contract, mount.name] = mount
        self._host.touch(self)

    def _services(self, signature: Signature) -> dict[str, Any]:
        """What to inject, by parameter."""
        services = {}
        for need in signature.needs:
            offered = {mount.name: mount.service for mount in self._offered if mount.contract == need.contract}
            services[need.parameter] = choose(need, offered)
        return services

    def _from_marks(self, function: Any) -> list[Any]:
        """The tools, the handler and the triggers that a function's decorators ask for."""
        signature = self.signatures.get(function) or Signature(function, self._contracts)
        services = self._services(signature)
        marks = marks_of(function)
        around = self._host.around_thread
        made: list[Any] = [signature.tool(services, around, **mark.options) for mark in marks if mark.kind == "tool"]
        triggers = [mark.options for mark in marks if mark.kind == "trigger"]
        options = next((mark.options for mark in marks if mark.kind == "handler"), {})
        if not triggers and not options:
            return made
        handler = options.get("name") or f"{self.name}.{function.__name__}"
        made.append(signature.handler(services, around, **{**options, "name": handler}))
        note_handler(function, handler)
        for marked in triggers:
            fields = dict(marked)
            data_type = fields.pop("data_type")
            name = handler
            if fields["name"]:
                name = fields["name"]
            elif len(triggers) > 1:
                name = f"{handler}:{fields['subject']}"
            trigger = Trigger(**{**fields, "name": name, "handler": handler})
            check_templates(trigger, signature.data_type if data_type is Any else data_type)
            made.append(trigger)
        return made

    def _hook(self, function: Any) -> Hook:
        signature = self.signatures.get(function) or hook_signature(function, self._contracts)
        return bind_hook(self.name, function, [*signature.arguments], self._services(signature))

    async def _enter(self, stack: AsyncExitStack, function: Any) -> Any:
        signature = self.signatures[function]
        signature.refuse_arguments()
        services = self._services(signature)
        if inspect.isasyncgenfunction(function):
            return await stack.enter_async_context(asynccontextmanager(function)(**services))
        if inspect.isgeneratorfunction(function):
            return stack.enter_context(contextmanager(function)(**services))
        result = function(**services)
        return await result if inspect.isawaitable(result) else result

    async def _open(self, stack: AsyncExitStack) -> None:
        await self._start_providers(stack)
        for function in self.definition.marked("tool", "handler", "trigger"):
            self.mount(function)
        self.hooks += map(self._hook, self.definition.hooks)
        Hooks(self.hooks)  # raises if one is invalid
        for function in self.definition.marked("lifespan"):
            await self._enter(stack, function)
        for name in self.definition.unreached.values():
            hint = "bind a method (`f = Shop().f`), list an import in __all__, and use functools.wraps in a decorator"
            logger.warning('plugin "%s" marks %s, which is not mounted: %s', self.name, name, hint)

    async def _start_providers(self, stack: AsyncExitStack) -> None:
        """Each starts after those that it needs. One whose contract the application supplies does not start."""
        supplied = {mount.contract for mount in self._offered if not mount.plugin}
        waiting = {
            provider: contract for provider, contract in self.definition.provides.items() if contract not in supplied
        }
        while waiting:
            provider = next((each for each in waiting if not self._needs_another(each, waiting)), None)
            if provider is None:
                raise PluginError(f"these providers need each other: {', '.join(each.__name__ for each in waiting)}")
            contract = waiting.pop(provider)
            service = await self._enter(stack, provider)
            mount = Mount(provider.__name__, contract, self.name, service)
            self._add(mount)
            self._offered.append(mount)

    def _needs_another(self, provider: Any, waiting: Mapping[Any, str]) -> bool:
        to_come = {contract for other, contract in waiting.items() if other is not provider}
        return any(need.contract in to_come for need in self.signatures[provider].needs)

    async def start(self, owner: TaskGroup, patience: float) -> bool:
        owner.start_soon(self._live)
        return await self._ready.wait(patience) and self._started

    async def _live(self) -> None:
        """The task that owns the plugin's resources. Only the host ends it, so they close in order whatever happens."""
        task_owner.set(None)
        try:
            with self._cancel_scope:
                async with background() as self.tasks.owner, AsyncExitStack() as stack:
                    try:
                        await self._open(stack)
                        self._started = True
                    except (Exception, SystemExit) as error:
                        self.error = error  # not raised through the stack, so that code after a yield still runs
                    else:
                        self._ready.set()
                        await self._drained.wait()
        except BaseException as error:
            if self._started or not self.error:  # why it could not start matters more than how it then closed
                self.error = error
            if self._started:
                logger.error('plugin "%s" failed: %s', self.name, locate(error))
        finally:
            self.tasks.owner = None
            self._ready.set()
            self.closed.set()

    async def close(self, patience: float) -> None:
        with anyio.move_on_after(patience):
            await self.retire()
            self._drained.set()
            if self._ready.is_set:
                await self.closed.wait()
            else:  # it is stuck in starting, and the cancel below ends that
                await anyio.lowlevel.checkpoint()
        self._cancel_scope.cancel()

    async def retire(self) -> None:
        """End the background tasks. Resources stay open for the turns that pinned them."""
        await self.tasks.stop()
