"""`quiesce new plugin`."""

import keyword
import re
from importlib.metadata import entry_points
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from quiesce import InvalidInput
from quiesce.cli import show

from ._init import write_templates


def new_plugin(name: Annotated[str, typer.Argument(help="Such as weather, or acme-crm.")]) -> None:
    """Write a plugin package, with its tests, in ./NAME."""
    module = name.replace("-", "_").lower()
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name) or keyword.iskeyword(module):
        raise InvalidInput(f'"{name}" cannot name a package: use letters, digits and hyphens, and start with a letter')
    if name in entry_points(group="quiesce").names:
        raise InvalidInput(f'a plugin named "{name}" is already installed')
    if Path(name).exists():
        raise InvalidInput(f"{name} already exists, so nothing was written")
    files = {
        "pyproject.toml": "pyproject.toml.txt",
        "README.md": "README.md.txt",
        f"src/quiesce_{module}/__init__.py": "plugin.py.txt",
        f"tests/test_{module}.py": "test.py.txt",
    }
    write_templates(Path(name), "plugin", files, lambda text: Template(text).substitute(name=name, module=module))
    steps = [f"cd {name}", "pip install -e .", "pytest", f"quiesce check {name}"]
    show("\n  ".join([f"Wrote {name}. With quiesce[testing] installed, try:\n", *steps]))
