"""Files as blocks of a message."""

import base64
from pathlib import Path, PurePosixPath

from quiesce import InvalidInput
from quiesce.contracts.messages import Image, Text

from .text_files import read_text

__all__ = ["LARGEST_DOCUMENT", "document", "document_type", "read_attachment"]

LARGEST_DOCUMENT = 5_000_000  # in base64, it still fits an event or a result

# What some provider reads. Python's own table of types depends on the machine.
_OFFICE = "application/vnd.openxmlformats-officedocument"
_DOCUMENTS = {
    ".pdf": "application/pdf",
    ".doc": "application/msword",
    ".xls": "application/vnd.ms-excel",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
}
_IMAGES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".gif": "image/gif", ".webp": "image/webp"}


def document_type(name: str, label: str = "") -> str | None:
    """The media type of a document that models read: by its `label` if that says anything, or else by its name."""
    label = label.partition(";")[0].strip().lower()
    if label in ("", "application/octet-stream"):
        return _DOCUMENTS.get(PurePosixPath(name).suffix.lower())
    return label if label in _DOCUMENTS.values() else None


def document(data: bytes, media_type: str, name: str) -> Image:
    """A block for a prompt or a tool's result. Only the last part of `name` is kept."""
    if not data:
        raise InvalidInput(f'"{name}" is empty')
    if len(data) > LARGEST_DOCUMENT:
        raise InvalidInput(f'"{name}" is larger than {LARGEST_DOCUMENT:,} bytes: split it')
    return Image(media_type, base64.b64encode(data).decode(), name=PurePosixPath(name).name)


def read_attachment(path: Path) -> Text | Image:
    """A document, an image, or else a text file."""
    media_type = document_type(path.name) or _IMAGES.get(path.suffix.lower())
    try:
        if not media_type or not path.is_file():
            return Text(f'\n\nThe file "{path.name}":\n{read_text(path, LARGEST_DOCUMENT)}')
        with path.open("rb") as file:
            return document(file.read(LARGEST_DOCUMENT + 1), media_type, path.name)
    except (InvalidInput, OSError) as error:
        raise InvalidInput(f"cannot attach {path}: {error}") from None
