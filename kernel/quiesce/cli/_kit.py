"""The plugin author's commands: new, check and simulate."""

import keyword
import logging
import re
import time
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from .. import Event, InvalidInput, check_subject
from .._loader._source import entry_points
from .._storage._runtime import logger
from .._values._records import API_VERSION
from ._command import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from ._init import write_templates
from ._input import read_json


def new_plugin(name: Annotated[str, typer.Argument(help="Such as weather, or acme-crm.")]) -> None:
    """Write a plugin package, with its tests, in ./NAME."""
    module = name.replace("-", "_").lower()
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name) or keyword.iskeyword(module):
        raise InvalidInput(f'"{name}" cannot name a package: use letters, digits and hyphens, and start with a letter')
    if name in entry_points("quiesce"):
        raise InvalidInput(f'a plugin named "{name}" is already installed')
    if Path(name).exists():
        raise InvalidInput(f"{name} already exists, so nothing was written")
    files = {
        "pyproject.toml": "pyproject.toml.txt",
        "README.md": "README.md.txt",
        f"src/quiesce_{module}/__init__.py": "plugin.py.txt",
        f"tests/test_{module}.py": "test.py.txt",
    }
    write_templates(
        Path(name), "plugin", files, lambda text: Template(text).substitute(name=name, module=module, api=API_VERSION)
    )
    steps = [f"cd {name}", "pip install -e .", "pytest", f"quiesce check {name}"]
    show("\n  ".join([f"Wrote {name}. With quiesce[testing] installed, try:\n", *steps]))


@synchronous
async def check(
    plugin: Annotated[str, typer.Argument(help="A file, a package's folder, a module, or an installed plugin.")],
    event: Annotated[list[str] | None, typer.Option(help="SUBJECT=DATA, to try its triggers with. Repeatable.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Check a plugin with no test code. It runs no tool that has an effect. Exits 1 on a problem."""
    from ..testing._checkup import check_up

    given = [each.partition("=") for each in event or ()]
    events = [
        Event(check_subject(subject), read_json(data or "null", "DATA"), "event", 1e9) for subject, _, data in given
    ]
    project = sorted(Path(plugin).glob("src/*/__init__.py"))  # as `new plugin` lays it out
    installed = plugin in entry_points("quiesce")
    logger.setLevel(logging.ERROR)
    target = entry_points("quiesce")[plugin].module if installed else str(project[0].parent) if project else plugin
    findings = await check_up(open_kernel(config).config, target, events)
    show_table([finding._asdict() for finding in findings], ["check", "status", "detail"], as_json=as_json)
    raise typer.Exit(any(finding.status == "problem" for finding in findings))


def simulate(
    seed: Annotated[int, typer.Option(help="Of the first run; each further run takes the next.")] = 0,
    runs: Annotated[int, typer.Option(min=1)] = 20,
    turns: Annotated[int, typer.Option(help="Go on until this many turns have ended.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Run three real kernels in virtual time under seeded faults, and check the invariants. Exits 1 if one breaks."""
    from .._values._json import digest
    from ..testing._invariants import Violation
    from ..testing._seeded import run_seed

    logger.setLevel(logging.CRITICAL)  # the faults are meant
    done, ended, trace, started = 0, 0, "", time.process_time()
    while done < runs or ended < turns:
        try:
            run = run_seed(seed + done)
        except Violation as violation:
            show(f"{violation}\nTo see it again: quiesce simulate --seed {seed + done} --runs 1")
            raise typer.Exit(1) from None
        done, ended, trace = done + 1, ended + run.turns, digest((trace + run.digest).encode())
    rate = round(ended * 60 / (time.process_time() - started))
    if as_json:
        return show({"seed": seed, "runs": done, "turns": ended, "digest": trace}, as_json=True)
    show(f"{done} runs, {ended:,} turns, no violation. Digest {trace}.")
    typer.echo(f"{rate:,} turns a minute of one core", err=True)
