"""Files as clients send and show them."""

import base64
from urllib.parse import unquote_to_bytes

from quiesce import InvalidInput
from quiesce.contracts.messages import Image
from quiesce.shared.documents import LARGEST_DOCUMENT, document_type


def file_from_url(url: str, media_type: str, name: str) -> Image:
    """Any other scheme would have a provider read a file or a bucket with our credentials."""
    scheme, _, rest = url.partition(":")
    if scheme.lower() in ("http", "https"):
        return Image(_media_type(media_type, name), url=url, name=name)
    header, comma, data = rest.partition(",")
    if scheme.lower() != "data" or not comma:
        raise InvalidInput(f"a file needs a data:, https: or http: URL: {url!r:.60}")
    if not header.lower().endswith(";base64"):
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    return file_from_data(data, media_type or header.partition(";")[0], name)


def file_from_data(data: str, media_type: str, name: str) -> Image:
    """A provider that refused it would refuse each later turn too, so it is checked here."""
    called = f'the file "{name}"' if name else "a file"
    data = "".join(data.split())
    try:
        size = len(base64.b64decode(data, validate=True))
    except ValueError:
        raise InvalidInput(f"{called} is not valid base64") from None
    if not 0 < size <= LARGEST_DOCUMENT:
        raise InvalidInput(f"{called} has {size:,} bytes, and must have from 1 to {LARGEST_DOCUMENT:,}")
    return Image(_media_type(media_type, name), data, name=name)


def url_of(file: Image) -> str:
    return file.url or f"data:{file.media_type};base64,{file.data}"


def _media_type(label: str, name: str) -> str:
    return document_type(name, label) or label or ("application/octet-stream" if name else "")
