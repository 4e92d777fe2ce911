"""Which files can be indexed, and how each becomes passages. MarkItDown reads those that are not plain text."""

import logging
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from quiesce import InvalidInput
from quiesce.shared.text_files import read_text

_MARKDOWN = (".md", ".markdown", ".mdx")
_PLAIN = (*_MARKDOWN, ".txt", ".text", ".rst")
_CONVERTERS = {".pdf": "Pdf", ".docx": "Docx", ".html": "Html", ".htm": "Html", ".xhtml": "Html", ".ipynb": "Ipynb"}
_LARGEST = 3 << 20  # of text, so that a file's passages fit in one of the ledger's values
_LARGEST_DOCUMENT = 100 << 20
_EXTRA = "reading it needs an extra: pip install 'quiesce[documents]'"
KINDS = ".md, .txt, .rst, .pdf, .docx, .html or .ipynb"

Passage = tuple[int, int, str, str]  # a `Chunk`, as it is stored


def is_converted(path: Path) -> bool:
    return path.suffix.lower() in _CONVERTERS


@cache
def can_convert() -> bool:
    return all(map(find_spec, ("markitdown", "mammoth", "pdfminer")))


def why_skipped(path: Path) -> str | None:
    """For a file that was found in a folder. One that is named is read as text, whatever it is called."""
    if path.name.startswith("~$"):
        return "it is an editor's lock file"
    if is_converted(path):
        return None if can_convert() else _EXTRA
    return None if path.suffix.lower() in _PLAIN else "no reader for its type"


def passages(path: Path) -> list[Passage]:
    """Those of a converted file have their page in place of their lines, or 0 if that is not known."""
    from ._chunks import chunks

    if not is_converted(path):
        return [*chunks(read_text(path, _LARGEST), markdown=path.suffix.lower() in _MARKDOWN)]
    text = _convert(path)
    is_pdf = path.suffix.lower() == ".pdf"
    if not text.strip():
        raise InvalidInput("it holds no text" + (": if it is a scan, run OCR on it first" if is_pdf else ""))
    if len(text.encode()) > _LARGEST:
        raise InvalidInput(f"its text is larger than {_LARGEST:,} bytes: split it")
    pages = list(enumerate(text.split("\f"), 1)) if is_pdf and "\f" in text else [(0, text)]
    return [(at, at, each.headings, each.text) for at, page in pages for each in chunks(page, markdown=not is_pdf)]


def _convert(path: Path) -> str:
    if not can_convert():
        raise InvalidInput(_EXTRA)
    from markitdown import StreamInfo, converters

    logging.getLogger("pdfminer").setLevel(logging.ERROR)  # it remarks on every odd font
    suffix = path.suffix.lower()
    # Chosen by name. Left to guess, it reads a damaged document as plain text.
    converter = getattr(converters, f"{_CONVERTERS[suffix]}Converter")()
    as_written = {"strip": ["a"], "escape_underscores": False, "escape_asterisks": False}
    try:
        if not path.is_file():
            raise InvalidInput("it is not a regular file")
        if path.stat().st_size > _LARGEST_DOCUMENT:
            raise InvalidInput(f"it is larger than {_LARGEST_DOCUMENT:,} bytes: split it")
        with path.open("rb") as file:
            text: str = converter.convert(file, StreamInfo(extension=suffix), **as_written).markdown
    except InvalidInput:
        raise
    except Exception as error:  # each parser has errors of its own
        cause = getattr(error, "strerror", None) or f"{type(error).__name__} {error}".strip()
        raise InvalidInput(
            f"it cannot be read as a {suffix} file, so it may be damaged or locked: {cause:.200}"
        ) from None
    return text.encode(errors="replace").decode().replace("\0", "").replace("\r\n", "\n")
