"""Keeping a guest, with the processes that it starts, within its memory and its share of the CPU."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from ._extra import imported
from ._settings import Settings

_LOOK = 0.1
_LOOKS_FOR_CHILDREN = 10  # to find them takes a pass over all of the machine's processes
_LONGEST_PAUSE = 0.4


def library_for(settings: Settings) -> Any:
    if settings.memory_mb is None and settings.cpus is None:
        return None
    return imported("psutil", '"memory_mb"' if settings.memory_mb else '"cpus"')


async def watch(psutil: Any, pid: int, settings: Settings) -> str | None:
    """Returns what the guest has done wrong, or None if it has gone."""
    debt = 0.0  # seconds of CPU, beyond its share
    used: float | None = None
    looked = time.monotonic()
    with suppress(psutil.NoSuchProcess):
        guest = psutil.Process(pid)
        while True:
            family = [guest, *guest.children(recursive=True)]
            for _ in range(_LOOKS_FOR_CHILDREN):
                memory, total = _usage(psutil, family)
                debt += 0 if used is None else max(total - used, 0)
                used = total
                if settings.memory_mb and memory > settings.memory_mb << 20:
                    return f"was stopped for using over {settings.memory_mb} MB of memory"
                if settings.cpus:
                    debt = max(debt - (time.monotonic() - looked) * settings.cpus, 0)
                    looked = time.monotonic()
                if settings.cpus and debt:
                    await _pause(psutil, family, min(debt / settings.cpus, _LONGEST_PAUSE))
                await asyncio.sleep(_LOOK * min(settings.cpus or 1, 1))
    return None


def _usage(psutil: Any, family: list[Any]) -> tuple[int, float]:
    """Bytes held, and seconds of CPU. Those of a child that has ended, however briefly it lived, are its parent's."""
    memory = 0
    seconds = 0.0
    for each in family:
        with suppress(psutil.Error):
            memory += each.memory_info().rss
            seconds += sum(each.cpu_times()[:4])
    return memory, seconds


async def _pause(psutil: Any, family: list[Any], seconds: float) -> None:
    try:
        for each in family:
            with suppress(psutil.Error):
                each.suspend()
        await asyncio.sleep(seconds)
    finally:
        for each in family:
            with suppress(psutil.Error):
                each.resume()
