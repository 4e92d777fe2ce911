"""Reading the text files that people write."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from quiesce import InvalidInput
from quiesce.lowlevel import decode_text

__all__ = ["read_text", "walk"]

_SKIPPED = {".git", ".hg", ".quiesce", ".venv", "__pycache__", "node_modules"}


def read_text(path: Path, largest: int) -> str:
    """Unicode text with "\\n" for line ends, or `InvalidInput` that says what is wrong but not where."""
    try:
        if path.stat().st_size > largest:
            raise InvalidInput(f"it is larger than {largest:,} bytes: split it")
        if not path.is_file():
            raise InvalidInput("it is not a regular file")
        data = path.read_bytes()
        text = decode_text(data)
    except OSError as error:
        raise InvalidInput(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8 text: save it as UTF-8") from None
    if "\0" in text:
        raise InvalidInput("it is not text")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def walk(root: Path, failed: Callable[[OSError], None]) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, but sorted, through each linked folder once, and past the folders that tools keep."""
    seen: set[tuple[int, int]] = set()
    for folder, folders, files in os.walk(root, onerror=failed, followlinks=True):
        try:
            status = os.stat(folder)
        except OSError:  # it has just gone
            continue
        identity = (status.st_dev, status.st_ino)
        if identity in seen:
            folders.clear()
            continue
        seen.add(identity)
        folders[:] = sorted(set(folders) - _SKIPPED)
        yield folder, folders, sorted(files)
