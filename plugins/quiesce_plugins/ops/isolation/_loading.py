"""The loader of `[isolated.NAME]`: it imports the plugin in a child, and makes one that stands in for it."""

from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any

from quiesce import Config, Kernel, Plugin, provide
from quiesce.contracts.model import Backend
from quiesce.contracts.secrets import Secrets
from quiesce.lowlevel import StandIn

from ._environment import environment_for
from ._process import Launch
from ._settings import Settings
from ._stand_ins import Mounts, backend_for, hook_for
from ._supervisor import Supervisor, import_in_a_process, variables_for


async def load(name: str, config: Config, fresh: bool) -> StandIn:
    settings = config.parse(config.data["isolated"][name], Settings, f"isolated.{name}")
    environment = None
    if settings.requires is not None:
        environment = await environment_for(settings.requires, config.root, fresh=fresh)
    others = {
        other: config.expand(table["plugin"]) for other, table in config.data["isolated"].items() if other != name
    }
    launch = Launch(name, settings, config.root, environment, others)
    process, declared = await import_in_a_process(launch, variables_for(launch, config))
    unused = [(process, declared)]  # until the plugin starts. If new settings start it again, it gets a new process.

    # Services are injected by type, so each isolated plugin needs a type of its own.
    own: Any = type(f"Supervisor of {name}", (Supervisor,), {})

    async def guest(plugin: Plugin, kernel: Kernel, config: Config, secrets: Secrets | None) -> Any:
        supervisor = own(launch, plugin, kernel, config, secrets)
        async with supervisor.running(unused.pop() if unused else None):
            mounts = Mounts(plugin, supervisor)
            mounts.follow(supervisor.manifest)
            supervisor.on_change = mounts.follow
            for number, hook in enumerate(supervisor.manifest.hooks):
                plugin.mount(hook_for(supervisor, number, hook))
            yield supervisor

    async def discard() -> None:
        while unused:
            await unused.pop()[0].stop()

    guest.__annotations__["return"] = AsyncIterator[own]
    providers = [guest, *(_backend_provider(name, number, own) for number in range(declared.backends))]
    plugin = SimpleNamespace(**{f"provider_{at}": provide(each) for at, each in enumerate(providers)})
    return StandIn(plugin, declared.sections, declared.provides, declared.needs, discard)


def _backend_provider(name: str, number: int, own: type) -> Callable[..., Backend]:
    def backend(supervisor: Supervisor) -> Backend:
        return backend_for(supervisor, supervisor.manifest.backends[number])

    backend.__annotations__["supervisor"] = own
    backend.__name__ = f"{name} backend {number}"
    return backend
