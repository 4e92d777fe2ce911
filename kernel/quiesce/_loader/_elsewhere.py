"""Plugins that run outside this process. A loader, which a section of the config names, stands in for each."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._mounts._marked import note_plugin_elsewhere
from .._values import _json
from .._values._config import Config
from .._values._installed import entry_points
from ._source import Source, resolve

LOADERS = "quiesce.loaders"


@dataclass(frozen=True)
class StandIn:
    """What a loader returns for a plugin that runs elsewhere.

    `plugin` is loaded as a module is. `sections` are those of the config that the real one claims. It cannot share the
    contracts in `provides` or get those in `needs`, so it is refused if another plugin is on the other side of one.
    `discard` is awaited if it is not started after all.
    """

    plugin: Any
    sections: Sequence[str]
    provides: Sequence[str]
    needs: Sequence[str]
    discard: Callable[[], Awaitable[None]]


def sources_elsewhere(config: Config) -> Iterator[tuple[Source, Source]]:
    """Each `[SECTION.NAME]` of a loader, with the source that its `plugin` would be in this process."""
    for section in entry_points(LOADERS).keys() & config.data.keys():
        tables = config.data[section]
        if not isinstance(tables, dict):
            raise config.error(section, f"must hold a table for each plugin, as in [{section}.NAME]")
        for name, table in tables.items():
            target = table.get("plugin") if isinstance(table, dict) else None
            if not (isinstance(target, str) and target):
                raise config.error(f"{section}.{name}", 'needs "plugin": a file, a package or a module\'s name')
            target = config.parse(target, str, f"{section}.{name}.plugin")
            found = list(resolve(target, config.root))
            if len(found) != 1:
                raise config.error(f"{section}.{name}", f'"{target}" must be one plugin, and holds {len(found)}')
            note_plugin_elsewhere(found[0].imported_as(), name)
            yield replace(found[0], name=name, loader=section, table=_json.digest(repr(table).encode())), found[0]


async def stand_in_for(source: Source, config: Config, *, fresh: bool) -> StandIn:
    load = entry_points(LOADERS)[source.loader].load()
    made: StandIn = await load(source.name, config, fresh)
    return made
