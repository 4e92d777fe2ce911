"""Reading values whole, when the stream may hold each as several messages."""

import asyncio
import math
from collections.abc import Sequence

from ..._values._errors import LedgerError
from ._parts import PART, place
from ._stream import Message, Stream, weigh

_BLIND_PAGE = 512
_WORTH_ASKING_TOGETHER = 8
_TOGETHER = 256


async def last_value(stream: Stream, subject: str) -> Message | None:
    torn = 0
    while (message := await stream.last(subject)) and PART in message.headers:
        count = place(message.headers)[1]
        values = await read_values(stream, subject, message.sequence - count, 1)
        if values:
            return values[0]
        if torn == message.sequence:  # otherwise it was only replaced meanwhile
            raise LedgerError(f"the stream {stream.name} has lost part of the value at {message.sequence}")
        torn = message.sequence
    return message


async def last_values(stream: Stream, subjects: Sequence[str], witness: str) -> list[Message | None]:
    """As `last_value` for each. One request for many costs the two ends far less than a request each.

    `witness` is a subject that has a message, so that the answer says who gave it even if none of these has one.
    """
    values: list[Message | None] = []
    for at in range(0, len(subjects), _TOGETHER):
        some = subjects[at : at + _TOGETHER]
        found = None
        if len(some) >= _WORTH_ASKING_TOGETHER:
            found = await stream.last_of([*some, witness])
        if found is None or any(PART in message.headers for message in found.values()):
            values += await asyncio.gather(*(last_value(stream, subject) for subject in some))
        else:
            values += map(found.get, some)
    return values


async def current_values(stream: Stream, filter: str) -> list[Message]:
    """Where a subject comes twice, the later value stands."""
    messages = await stream.last_of_each(filter)
    if messages is None or any(PART in message.headers for message in messages):
        return await read_values(stream, filter)
    return messages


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
            after = message.sequence
            missing = 0
            if PART in message.headers:
                number, count = place(message.headers)
                parts = [*(parts if number > 1 else ()), message]
                missing = count - number
                if missing:
                    continue
                if len(parts) != count or parts[0].sequence != after - count + 1:
                    continue
                message.data = b"".join(part.data for part in parts)
            values.append(message)
            max_bytes = max_bytes - len(message.data)
            if max_bytes <= 0:
                break
        if no_more:
            break
    return values[:limit]


async def read_values_back(stream: Stream, subject: str, before: int | None, limit: int) -> list[Message]:
    """Newest first. A stream is read only forwards, so this finds where to start by asking for counts."""
    if before is None:
        last = await stream.last(subject)
        before = last.sequence + 1 if last else 0
    values: list[Message] = []
    reach = 1
    while len(values) < limit and before > 1:
        start, count = await _start_for(stream, subject, before, (limit - len(values)) * reach)
        earlier: list[Message] = []
        while page := await read_values(stream, subject, earlier[-1].sequence if earlier else start, count + 1):
            earlier += [value for value in page if value.sequence < before]
            if len(page) <= count or page[-1].sequence >= before - 1:
                break
        values += reversed(earlier)
        if not start:
            break
        if earlier:
            before = earlier[0].sequence
        else:  # a value in many parts began before the start
            reach *= 4
    return values[:limit]


async def _start_for(stream: Stream, subject: str, before: int, wanted: int) -> tuple[int, int]:
    """A sequence with about `wanted` messages between it and `before`, or 0, and how many there are."""
    whole, later = await asyncio.gather(stream.count(subject, 0), stream.count(subject, before - 1))
    if whole is None or later is None:
        return 0, _BLIND_PAGE
    start = 0
    low = whole[0]
    low_count = whole[1] - later[1]
    high = before
    high_count = 0
    for step in range(64):
        if low_count <= 2 * wanted or high - low < 2:
            break
        # Guesses by density alternate with halving, which bounds them where a log was written in bursts.
        share = 0.5 if step % 2 else (low_count - 1.5 * wanted) / (low_count - high_count)
        guess = min(low + int((high - low) * share), high - 2)
        found = await stream.count(subject, guess)
        if found is None:
            break
        if found[1] - later[1] >= wanted:
            start = guess
            low = found[0]
            low_count = found[1] - later[1]
        else:
            high = guess + 1
            high_count = found[1] - later[1]
    return start, max(low_count, 1)
