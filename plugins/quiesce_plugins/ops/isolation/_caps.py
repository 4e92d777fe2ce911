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
    used: dict[int, float] = {}
    looked = time.monotonic()
    with suppress(psutil.NoSuchProcess):
        guest = psutil.Process(pid)
        while True:
            family = [guest, *guest.children(recursive=True)]
            for _ in range(_LOOKS_FOR_CHILDREN):
                memory = 0
                for each in family:
                    with suppress(psutil.Error):
                        memory += each.memory_info().rss
                        total = sum(each.cpu_times()[:2])
                        debt += total - used.get(each.pid, total)
                        used[each.pid] = total
                if settings.memory_mb and memory > settings.memory_mb << 20:
                    return f"was stopped for using over {settings.memory_mb} MB of memory"
                if settings.cpus:
                    debt = max(debt - (time.monotonic() - looked) * settings.cpus, 0)
                    looked = time.monotonic()
                if settings.cpus and debt:
                    await _pause(psutil, family, min(debt / settings.cpus, _LONGEST_PAUSE))
                await asyncio.sleep(_LOOK * min(settings.cpus or 1, 1))
            used = {each.pid: used[each.pid] for each in family if each.pid in used}
    return None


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
