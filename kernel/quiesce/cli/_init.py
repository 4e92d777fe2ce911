"""A new project."""

from collections.abc import Callable, Mapping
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
    write_templates(folder, "project", _FILES)
    print("Wrote quiesce.toml and tools.py. Try:\n" + ("" if folder == Path() else f"\n  cd {folder}") + _NEXT)


def write_templates(folder: Path, kind: str, names: Mapping[str, str], fill: Callable[[str], str] = str) -> None:
    """Write each file from its template, unless it exists."""
    try:
        for name, template in names.items():
            if not (file := folder / name).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(fill((files(__package__) / kind / template).read_text("utf-8")), "utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot write {error.filename}: {error.strerror}") from None
