"""What installed packages declare."""

import importlib.metadata
from collections.abc import Mapping
from functools import cache


@cache
def _all_entry_points() -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points()  # type: ignore[return-value,unused-ignore]


@cache
def entry_points(group: str) -> Mapping[str, importlib.metadata.EntryPoint]:
    """The entry points of a group, in the order of their names."""
    found = {point.name: point for point in _all_entry_points().select(group=group)}
    return dict(sorted(found.items()))


def look_for_new_packages() -> None:
    _all_entry_points.cache_clear()
    entry_points.cache_clear()
