"""What other processes have used, from Linux's /proc."""

import os
import resource
import time
from contextlib import suppress
from pathlib import Path


def family(pid):
    yield pid
    for listed in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listed.read_text().split():
                yield from family(int(child))


def cpu_seconds(*pids):
    """Of some processes and all their descendants, those that have ended included."""
    ticks = 0
    for member in {member for pid in pids for member in family(pid)}:
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def own_cpu_seconds():
    """Of this process and all its descendants. It is finer than `cpu_seconds`, which counts in steps of 10 ms."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = ended.ru_utime + ended.ru_stime
    for member in family(os.getpid()):
        with suppress(OSError):
            seconds += time.clock_gettime(~member << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    return seconds
