"""How many pages a PDF has, for an estimate that is not worth a parser."""

import base64
import re
import zlib
from contextlib import suppress

_PAGE = re.compile(rb"/Type\s*/Page\b")
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)  # since PDF 1.5, pages may be in these
_MOST_STREAMS = 500
_STREAM = 1 << 17  # how much of each is read, packed and unpacked


def count_pages(data: str) -> int:
    """`data` is base64. What cannot be read has none."""
    try:
        pdf = base64.b64decode(data)
    except ValueError:
        return 0
    pages = len(_PAGE.findall(pdf))
    for _, found in zip(range(_MOST_STREAMS), _PACKED_OBJECTS.finditer(pdf), strict=False):
        with suppress(zlib.error):
            pages += len(
                _PAGE.findall(zlib.decompressobj().decompress(pdf[found.end() : found.end() + _STREAM], _STREAM))
            )
    return pages
