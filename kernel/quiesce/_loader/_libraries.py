"""Libraries that were installed again after this process had imported them. Python cannot take such a change."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache

FOLDERS = ("site-packages", "dist-packages")
_imported_from: dict[str, tuple[str, int]] = {}  # for each distribution, the record of its installation


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@cache
def _installed_in(folder: str, modified: int) -> dict[str, tuple[str, int]]:
    records = [entry for entry in os.scandir(folder) if entry.name.endswith(".dist-info")]
    return {_normal(each.name.partition("-")[0]): (each.name, each.stat().st_mtime_ns) for each in records}


def replaced_distributions() -> dict[str, tuple[str, int]]:
    """Since the first time that this was asked."""
    installed: dict[str, tuple[str, int]] = {}
    for folder in reversed(sys.path):
        if folder.endswith(FOLDERS):
            with suppress(OSError):
                installed |= _installed_in(folder, os.stat(folder).st_mtime_ns)
    return {name: record for name, record in installed.items() if _imported_from.setdefault(name, record) != record}


def outdated_libraries(imports: Collection[str], reloadable: Collection[str]) -> list[str]:
    """Those that these top-level imports need, at any depth. The packages in `reloadable` can be imported afresh."""
    replaced = replaced_distributions()
    if not replaced:
        return []
    owners = {name: [*map(_normal, found)] for name, found in importlib.metadata.packages_distributions().items()}
    in_use = {owner for name in owners.keys() & sys.modules.keys() - {*reloadable} for owner in owners[name]}
    for name in replaced.keys() - in_use:
        _imported_from[name] = replaced[name]
    needed = [owner for name in imports for owner in owners.get(name, ())]
    for name in needed:  # grows while it is read
        needed += {*_requirements_of(name)}.difference(needed)
    return sorted(replaced.keys() & in_use & {*needed})


def _requirements_of(name: str) -> Iterator[str]:
    with suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires(name) or ():
            if not (name == "quiesce" and "extra ==" in requirement):  # which are of the bundled plugins
                yield _normal(re.split(r"[^\w.-]", requirement)[0])
