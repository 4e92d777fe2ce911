"""A server in JavaScript that shortens a text can cut a character in two, and send one half of its UTF-16 pair.

The SDK cannot parse such a message and drops it, so the call would time out. The half is replaced before it looks.
"""

import re
from collections.abc import AsyncIterator
from typing import Any

import httpx2

# An escaped backslash and a whole pair are matched only to be passed over.
_HALF = re.compile(rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)")
_IN_AN_ESCAPE = b"\\u0123456789abcdefABCDEF"


def without_halves(json: bytes) -> bytes:
    if b"\\ud" not in json and b"\\uD" not in json:
        return json
    return _HALF.sub(lambda found: rb"\ufffd" if found[1] else found[0], json)


async def mend_halves(response: httpx2.Response) -> None:
    """An event hook. Every way of reading a response goes through `aiter_bytes`."""
    read = response.aiter_bytes

    async def mended(*args: Any, **options: Any) -> AsyncIterator[bytes]:
        held = bytearray()  # what may be the start of an escape that the next chunk ends
        async for chunk in read(*args, **options):
            complete = chunk.rstrip(_IN_AN_ESCAPE)
            if complete:
                yield without_halves(bytes(held) + complete)
                held.clear()
            held += chunk[len(complete) :]
        if held:
            yield without_halves(bytes(held))

    response.aiter_bytes = mended  # type: ignore[method-assign,assignment]
