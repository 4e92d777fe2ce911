"""Reading values whole, when the stream may hold each as several messages."""

import math

from ..._values._errors import LedgerError
from ._parts import PART, place
from ._stream import Message, Stream, weigh


async def last_value(stream: Stream, subject: str) -> Message | None:
    torn = 0
    while (message := await stream.last(subject)) and PART in message.headers:
        count = place(message.headers)[1]
        if values := await read_values(stream, subject, message.sequence - count, 1):
            return values[0]
        if torn == (torn := message.sequence):  # otherwise it was only replaced meanwhile
            raise LedgerError(f"the stream {stream.name} has lost part of the value at {message.sequence}")
    return message


async def read_values(
    stream: Stream, filter: str, after: int = 0, limit: int | None = None, max_bytes: float = math.inf
) -> list[Message]:
    """A value has the sequence of its last part. One that was removed while it was being read is left out."""
    values: list[Message] = []
    parts: list[Message] = []
    missing = 0
    while (limit is None or len(values) < limit) and max_bytes > 0:
        wanted = None if limit is None else max(limit - len(values), missing)
        messages = await stream.read(filter, after, wanted, max_bytes)
        no_more = (wanted is None or len(messages) < wanted) and (max_bytes == math.inf or weigh(messages) < max_bytes)
        for message in messages:
            after, missing = message.sequence, 0
            if PART in message.headers:
                number, count = place(message.headers)
                parts = [*(parts if number > 1 else ()), message]
                if missing := count - number:
                    continue
                if len(parts) != count or parts[0].sequence != after - count + 1:
                    continue
                message.data = b"".join(part.data for part in parts)
            values.append(message)
            if (max_bytes := max_bytes - len(message.data)) <= 0:
                break
        if no_more:
            break
    return values[:limit]
