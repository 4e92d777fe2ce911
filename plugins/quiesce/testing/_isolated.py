"""What a worker would refuse of an isolated plugin, for the checks that load one in their own process."""

from quiesce import Config, Kernel, Plugin, PluginError
from quiesce.contracts.model import Backend
from quiesce.contracts.secrets import Secrets
from quiesce.shared.crossing import refuse_live_hooks

from ._inside import hooks_of, shared_services


def refuse_what_cannot_cross(kernel: Kernel, name: str) -> None:
    try:
        refuse_live_hooks(hooks_of(kernel, name))
        for contract in shared_services(
            kernel, name, may_need=[Config, Kernel, Plugin, Secrets], may_provide=[Backend]
        ):
            why = "A service is a live object, which cannot pass between processes. Load it under `plugins` instead."
            raise PluginError(f"it shares a {contract} with the worker. {why}")
    except PluginError as error:
        raise PluginError(f'plugin "{name}" would fail to load: {error}') from None
