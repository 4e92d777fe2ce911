"""Figures as Markdown."""

import os
import platform
import statistics
from pathlib import Path


def number(value):
    """Three significant digits, and never an exponent."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.{sum(abs(value) < limit for limit in (100, 10, 1))}f}" if value else "0"


def spread(values):
    """The median, and the range if there is one."""
    middle, low, high = (number(pick(values)) for pick in (statistics.median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def section(title, method, head, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (head, *rows)]
    lines.insert(1, "|---" * len(head) + "|")
    print(f"\n## {title}\n\n{method}\n", *lines, sep="\n", flush=True)


def machine(folder):
    """One sentence on where the figures come from."""
    disk = "an unknown file system"
    if (table := Path("/proc/mounts")).exists():
        kinds = {Path(place): kind for _, place, kind, *_ in map(str.split, table.read_text().splitlines())}
        disk = next(kinds[place] for place in (folder, *folder.parents) if place in kinds)
    warning = " **That is memory, where a sync is free: use a checkout on a disk.**" if disk == "tmpfs" else ""
    system = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return f"{system}, load {os.getloadavg()[0]:.1f} at the start. The databases are on {disk}.{warning}"
