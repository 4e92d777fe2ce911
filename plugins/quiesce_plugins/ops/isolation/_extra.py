"""The libraries that only some settings need."""

import importlib
from typing import Any

from quiesce import PluginError


def imported(module: str, setting: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise PluginError(f'{setting} needs {module}: pip install "quiesce[isolated]"') from None
