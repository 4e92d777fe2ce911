"""Reading and writing several keys as one, outside any turn."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from .._values import _json
from .._values._errors import Conflict
from .._values._records import NULL
from ._contention import PlaceInLine
from ._runtime import Runtime
from ._state import Reads, Writes, check_key, commit_state, fold

T = TypeVar("T")


class Transaction:
    """What `Kernel.transact` gives its function. It reads its own writes."""

    def __init__(self, reads: Reads, writes: Writes) -> None:
        self._reads, self._writes = reads, writes

    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        if key in self._writes:
            value = fold(key, None, self._writes[key])
        else:
            await self._reads.load(check_key(key), checked=True)
            value = self._reads.cells[key].value
        return default if value is None else _json.decode(value, type, f'"{key}"')

    def put(self, key: str, value: Any) -> None:
        self._writes[check_key(key)] = [("put", msgspec.Raw(_json.encode(value, f'the value of "{key}"')))]

    def delete(self, key: str) -> None:
        self._writes[check_key(key)] = [("delete", NULL)]


async def transact(runtime: Runtime, change: Callable[[Transaction], Awaitable[T]]) -> T:
    place = PlaceInLine(runtime.lines, "a transaction")
    try:
        while True:
            reads, writes = Reads(runtime.ledger), Writes()
            result = await change(Transaction(reads, writes))
            try:
                if writes:
                    await commit_state(runtime, runtime.commit, reads, writes, place=place)
                elif len(reads.cells) > 1:  # they were read one after another
                    await reads.refresh(())
                return result
            except Conflict as lost:
                await place.lose(getattr(lost, "names", ()), writes)
    finally:
        place.leave()
