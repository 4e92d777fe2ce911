"""Reading and writing several keys as one, outside any turn."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from .._values._errors import Conflict
from ._contention import PlaceInLine
from ._runtime import Runtime
from ._state import Reads, Writes, commit_state, fold, past_indexes
from ._state_protocol import StagingState

T = TypeVar("T")


class Transaction(StagingState):
    """The `State` that `Kernel.transact` gives its function."""

    def __init__(self, reads: Reads, writes: Writes) -> None:
        self._reads = reads
        self._writes = writes

    def _staged(self) -> Writes:
        return self._writes

    async def _value(self, key: str) -> bytes | None:
        stored, _ = await self._reads.load(key, checked=True)
        return fold(key, stored.get(key), self._writes.get(key, ()))

    async def _page(self, span: str) -> tuple[dict[str, bytes], str | None]:
        stored, last = await self._reads.load(span, checked=True)
        listing = self._reads.listings[span]
        keys = {*stored, *filter(listing.covers, self._writes)}
        page = {}
        for key in sorted(keys, reverse=listing.span.reverse):
            value = fold(key, stored.get(key), self._writes.get(key, ()))
            if value is not None:
                page[key] = value
        return page, last


async def transact(runtime: Runtime, change: Callable[[Transaction], Awaitable[T]]) -> T:
    place = PlaceInLine(runtime.lines, "a transaction")
    try:
        while True:
            reads = Reads(runtime.ledger)
            writes = Writes()
            result = await change(Transaction(reads, writes))
            try:
                if writes:
                    await commit_state(runtime, runtime.commit, reads, past_indexes(writes), place=place)
                elif len(reads.cells) + len(reads.listings) > 1:  # they were read one after another
                    await reads.refresh(())
                return result
            except Conflict as lost:
                await place.lose(getattr(lost, "names", ()), writes)
    finally:
        place.leave()
