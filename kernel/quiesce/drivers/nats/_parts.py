"""Payloads past the server's limit travel, and are stored, as several messages in a row."""

import secrets
from collections.abc import Callable

from nats.aio.msg import Msg

from ._client import Headers

PART = "Quiesce-Part"  # "2/3"
WHOLE = "Quiesce-Whole"  # shared by the parts of one payload, where those of others can come between
_UNFINISHED = 256


def split(data: bytes, size: int) -> list[tuple[bytes, Headers]]:
    if len(data) <= size:
        return [(data, {})]
    starts = range(0, len(data), size)
    return [(data[at : at + size], {PART: f"{number}/{len(starts)}"}) for number, at in enumerate(starts, 1)]


def place(headers: Headers) -> tuple[int, int]:
    """Which part a message is, and of how many."""
    number, _, count = headers.get(PART, "").partition("/")
    if number.isdecimal() and count.isdecimal():
        return (int(number), int(count))
    return (1, 1)


def in_parts(data: bytes, size: int) -> list[tuple[bytes, Headers]]:
    """As `split`, for a way on which other senders' parts can come between."""
    parts = split(data, size)
    whole = secrets.token_hex(8) if len(parts) > 1 else None
    if whole:
        return [(part, {**headers, WHOLE: whole}) for part, headers in parts]
    return parts


def joining(receive: Callable[[Msg], None]) -> Callable[[Msg], None]:
    """Pass on whole messages. One that has lost a part is dropped."""
    unfinished: dict[str, list[bytes]] = {}

    def join(message: Msg) -> None:
        if message.headers and (whole := message.headers.get(WHOLE)):
            number, count = place(message.headers)
            parts = [*unfinished.pop(whole, ()), message.data]
            if len(parts) != number:
                return
            if number < count:
                unfinished[whole] = parts
                if len(unfinished) > _UNFINISHED:
                    del unfinished[next(iter(unfinished))]
                return
            message.data = b"".join(parts)
        receive(message)

    return join
