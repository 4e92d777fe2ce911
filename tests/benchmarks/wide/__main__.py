"""Each feature, through each interface, on each driver, at a usual size and ten times it, beside a floor."""

import argparse
import asyncio
import gc
import importlib
import logging
import os
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.environments import FOLDER
from tests.benchmarks.tables import machine, number, section

from .case import CASES, Case, Cost, Project
from .drivers import DRIVERS, installed
from .floors import UNITS

TINY = 3
METHOD = """Worst first. The cost is the CPU of every process, the server's too. Growth is the cost at ten times
the size, over the cost at the usual one. The model is scripted. {}"""


class Row(NamedTuple):
    case: Case
    driver: str
    sizes: list[int]
    costs: list[Cost]
    ratios: list[float]


def measure(run, driver, size):
    with tempfile.TemporaryDirectory(prefix="wide-", dir=FOLDER) as name, DRIVERS[driver](Path(name)) as url:
        project = Project(Path(name), url)
        gc.collect()
        asyncio.run(run(project, size))
        return project.cost


def measure_units(driver, quick):
    """The seconds of CPU for one of each."""
    units = {}
    for unit, usual in UNITS.items():
        count = max(usual // 20, 1) if quick else usual
        units[unit.__name__] = measure(unit, driver, count).cpu / count
    return units


def floor_of(case, size, units):
    each = sum(units[unit] * count for unit, count in case.floor.items())
    return size * each + sum(units[unit] * count for unit, count in case.once.items())


def measure_case(case, driver, sizes, units):
    costs = [measure(case.run, driver, size) for size in sizes]
    ratios = [cost.cpu / floor_of(case, size, units) for size, cost in zip(sizes, costs, strict=True)]
    return Row(case, driver, sizes, costs, ratios)


def cells(row):
    case = row.case
    floor = [f"{count} {unit} each" for unit, count in case.floor.items()]
    floor += [f"{count} {unit}" for unit, count in case.once.items()]
    return [
        f"{case.feature}, {case.interface}",
        case.work.format(" or ".join(map(number, row.sizes))),
        row.driver,
        ", ".join(floor),
        "; ".join(map(number, row.ratios)),
        number(row.costs[-1].cpu / row.costs[0].cpu) if len(row.costs) > 1 else "",
        number(row.costs[-1].cpu),
        number(row.costs[-1].clock),
    ]


def report(rows, units, where):
    rows = sorted(rows, key=lambda row: -row.ratios[-1])
    head = ["Feature", "Work", "Driver", "Floor", "Over the floor", "Growth", "CPU, s", "By the clock, s"]
    section("Over the floor", METHOD.format(where), head, map(cells, rows))
    unit_rows = [
        [unit.__name__, unit.__doc__, *(number(1000 * each[unit.__name__]) for each in units.values())]
        for unit in UNITS
    ]
    section("The floors' units", "In ms of CPU.", ["Unit", "Is", *units], unit_rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help='parts of names, such as "stores" or "erase/CLI"')
    parser.add_argument("--drivers", nargs="+", choices=DRIVERS, default=installed())
    parser.add_argument("--quick", action="store_true", help="one tiny size, which shows only that the cases work")
    flags = parser.parse_args()
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("cases_"):
            importlib.import_module(f"{__package__}.{module.name}")
    chosen = [case for case in CASES if any(part in case.name for part in flags.only)]
    if not chosen:
        parser.error("no case has such a name. There are: " + ", ".join(case.name for case in CASES))
    os.environ.pop("QUIESCE_URL", None)  # it would send the cases to a real ledger
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    logging.getLogger("quiesce").setLevel(logging.ERROR)  # held calls and lost swaps are part of some cases
    FOLDER.mkdir(exist_ok=True)
    gc.freeze()  # or a case would pay for looking through what the others have imported
    where = machine(FOLDER)
    rows = []
    units = {}
    cases = {driver: [case for case in chosen if case.driver in (None, driver)] for driver in flags.drivers}
    for driver in flags.drivers:
        units[driver] = measure_units(driver, flags.quick)
        for case in cases[driver]:
            progress = f"[{len(rows) + 1}/{sum(map(len, cases.values()))}] {case.name} on {driver}:"
            print(progress, end=" ", file=sys.stderr, flush=True)
            sizes = [TINY] if flags.quick else [case.usual, 10 * case.usual]
            rows.append(measure_case(case, driver, sizes, units[driver]))
            print(" | ".join(cells(rows[-1])[-4:]), file=sys.stderr)
    report(rows, units, where)


if __name__ == "__main__":
    main()
