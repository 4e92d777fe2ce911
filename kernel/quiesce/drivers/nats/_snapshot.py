"""The ledger as it was at one sequence of its stream.

The server's own snapshot does not give that on every version. It fixes the last sequence and then reads, so a key that
is rewritten meanwhile loses its old message and does not gain the new one. It also restores only under the same name.

So this reads the stream in order, and goes on through what has been written since. A message goes only because of a
later one, which is then read instead. To end, it closes the gate for a moment, which stops every commit but a lone
append. A read that then reaches the end of the stream with no gap has missed nothing, and ends between two commits.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from ..._values._errors import LedgerError
from .. import Driver
from .._copy import Copy, copy_at
from ._gate import Gate
from ._ledger import stored_in
from ._names import Names
from ._parts import PART, place
from ._stream import Message, Stream

_PAGE = 2000
_PAGE_BYTES = 8 << 20
_TRIES = 10
_LONGEST_PAUSE = 1.0  # seconds for which commits may be held up


@asynccontextmanager
async def snapshot(stream: Stream, names: Names, gate: Gate, scratch: Path) -> AsyncIterator[Driver]:
    async with copy_at(scratch) as copy:
        reader = _Reader(stream, names, copy)
        await reader.catch_up()
        await reader.drop_deleted_keys()
        for _ in range(_TRIES):
            await reader.catch_up()
            if await gate.while_closed(reader.finish):
                yield copy.driver
                return
        raise LedgerError("the ledger changes faster than this process can read it: back it up nearer to the server")


class _Reader:
    def __init__(self, stream: Stream, names: Names, copy: Copy) -> None:
        self._stream = stream
        self._names = names
        self._copy = copy
        self._after = 0
        self._parts: list[Message] = []

    async def catch_up(self) -> None:
        """To where the stream ends now."""
        end = await self._end()
        while self._after < end and await self._read_page():
            pass

    async def finish(self) -> bool:
        give_up_at = anyio.current_time() + _LONGEST_PAUSE
        while anyio.current_time() < give_up_at:
            start = self._after
            end = await self._end()
            count = 0
            while self._after < end and anyio.current_time() < give_up_at:
                read = await self._read_page()
                if not read:
                    break
                count += read
            if self._after >= end and count == self._after - start:
                return True
        return False

    async def drop_deleted_keys(self) -> None:
        """The mark of a deletion expires, and a long first reading may have reached its place too late."""
        subjects, _ = await self._stream.subjects(self._names.keys.under(""))
        present = set(map(self._names.keys.name, subjects))
        copied = await self._copy.driver.ledger.scan("")
        await self._copy.put([(key, 0, None) for key, _ in copied if key not in present])

    async def _end(self) -> int:
        last = await self._stream.last(f"{self._names.ledger}.>")
        return last.sequence if last else 0

    async def _read_page(self) -> int:
        """Returns how many messages it has read."""
        names = self._names
        messages = await self._stream.read(f"{names.ledger}.>", self._after, _PAGE, _PAGE_BYTES)
        keys = []
        records = []
        for value in filter(None, map(self._whole, messages)):
            if value.subject.startswith(f"{names.ledger}.key."):
                keys.append((names.keys.name(value.subject), value.sequence, stored_in(value).value))
            elif value.subject.startswith(f"{names.ledger}.log."):
                records.append((names.logs.name(value.subject), value.sequence, value.data))
        await self._copy.put(keys)
        await self._copy.append(records)
        if messages:
            self._after = messages[-1].sequence
        return len(messages)

    def _whole(self, message: Message) -> Message | None:
        """The value that this message ends, unless some of its parts have been removed."""
        if PART not in message.headers:
            return message
        number, count = place(message.headers)
        self._parts = [*(self._parts if number > 1 else ()), message]
        if number != count or len(self._parts) != count or self._parts[0].sequence != message.sequence - count + 1:
            return None
        message.data = b"".join(part.data for part in self._parts)
        return message
