"""A new project."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from .. import InvalidInput

_FILES = {"quiesce.toml": "quiesce.toml", "tools.py": "tools.py.txt", ".gitignore": "gitignore.txt"}
_NEXT = """
  quiesce run "Remember the milk"
  quiesce emit notes.new '{"text": "the eggs"}'
  quiesce serve --until-idle
  quiesce state get notes

The model is scripted; quiesce.toml says how to switch to Claude."""


def init(folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path()) -> None:
    """Write a working project: a config, a tool and a trigger."""
    for name in ("quiesce.toml", "tools.py"):
        if (folder / name).exists():
            raise InvalidInput(f"{folder / name} already exists, so nothing was written. Give init another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, template in _FILES.items():
            if not (folder / name).exists():
                (folder / name).write_bytes((files(__package__) / "project" / template).read_bytes())
    except OSError as error:
        raise InvalidInput(f"cannot write {error.filename}: {error.strerror}") from None
    print("Wrote quiesce.toml and tools.py. Try:\n" + ("" if folder == Path() else f"\n  cd {folder}") + _NEXT)
