"""The test kit. It needs the extra `testing`. Names are imported on first use, since pytest loads this package.

The parts that know nothing of models, such as the simulator and the drivers' suite, are in `kernel/quiesce/testing/`.
"""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._broker_contract import BrokerContract
    from ._contract import DriverContract
    from ._invariants import INVARIANTS, Violation
    from ._machine import check_invariants
    from ._mishaps import SimulatedFailure
    from ._model_contract import ModelContract
    from ._outsiders import World
    from ._plugin_checks import check_plugin
    from ._pytest_plugin import virtual_time
    from ._report import Report, Unreached
    from ._reruns import check_reruns
    from ._scripted import Recording, ScriptedModel
    from ._strategies import arguments, events
    from ._virtual_time import VirtualTimeLoop

__all__ = [
    "INVARIANTS", "BrokerContract", "DriverContract", "ModelContract", "Recording", "Report", "ScriptedModel",
    "SimulatedFailure", "Unreached", "Violation", "VirtualTimeLoop", "World", "arguments", "check_invariants",
    "check_plugin", "check_reruns", "events", "virtual_time",
]  # fmt: skip

__path__ = pkgutil.extend_path(__path__, __name__)

_MODULES = {
    "_broker_contract": ["BrokerContract"],
    "_contract": ["DriverContract"],
    "_invariants": ["INVARIANTS", "Violation"],
    "_machine": ["check_invariants"],
    "_model_contract": ["ModelContract"],
    "_pytest_plugin": ["virtual_time"],
    "_scripted": ["Recording", "ScriptedModel"],
    "_plugin_checks": ["check_plugin"],
    "_reruns": ["check_reruns"],
    "_mishaps": ["SimulatedFailure"],
    "_outsiders": ["World"],
    "_report": ["Report", "Unreached"],
    "_strategies": ["arguments", "events"],
    "_virtual_time": ["VirtualTimeLoop"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            try:
                return getattr(import_module(f".{module}", __name__), name)
            except ModuleNotFoundError as error:
                error.add_note("The test kit needs an extra: pip install 'quiesce[testing]'")
                raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
