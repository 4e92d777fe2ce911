"""A class's `__module__` is part of `Mount.contract` and of every pickle, so it must not follow its file around."""

import importlib
import sys

# The name that a module's classes go by, and where the module is.
_PLACES = {
    "_bus": "_storage._bus",
    "_config": "_values._config",
    "_errors": "_values._errors",
    "_event": "_values._event",
    "_hooks": "_mounts._hooks",
    "_host": "_loader._host",
    "_ledger": "_storage._ledger",
    "_mount": "_mounts._mount",
    "_plugin": "_loader._plugin",
    "_records": "_values._records",
    "_router": "_triggers._workers",
    "_stream": "_scheduler._stream",
    "_tool": "_mounts._tool",
    "_trace": "_values._trace",
    "_trigger": "_values._trigger",
    "_turn": "_edge._turn",
    "_updates": "_values._updates",
}


def fix_names() -> None:
    for name, place in _PLACES.items():
        module = sys.modules[f"quiesce.{name}"] = importlib.import_module(f"quiesce.{place}")
        for member in vars(module).values():
            if isinstance(member, type) and member.__module__ == module.__name__:
                member.__module__ = f"quiesce.{name}"
