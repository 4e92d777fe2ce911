"""The plugin that a simulation loads, reloads and unloads. It has one of everything that could be left behind."""

from collections.abc import Iterator

import anyio

from .. import Plugin, hookimpl, lifespan, on, provide, tool
from ._workload import Probe, Version


@provide
def version(probe: Probe) -> Iterator[Version]:
    probe.versions.append(opened := Version())
    try:
        yield opened
    finally:
        opened.open = False


@lifespan
def start(plugin: Plugin, probe: Probe, version: Version) -> None:
    async def tick() -> None:
        version.ticking = True
        try:
            await anyio.sleep_forever()
        finally:
            version.ticking = False

    plugin.spawn(tick)
    if probe.broken:
        raise RuntimeError("this version has a bug")


@tool
async def visit() -> None: ...


@on("guest")
async def greet() -> None: ...


@hookimpl
def after_turn() -> None: ...
