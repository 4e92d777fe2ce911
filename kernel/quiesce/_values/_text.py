"""Text from outside."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows writes, without its byte-order mark. `errors` is as for `bytes.decode`."""
    return data.decode(json.detect_encoding(data), errors)


def well_formed(text: str) -> str:
    """With the two halves of each UTF-16 pair joined, and U+FFFD for a half that is alone, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
