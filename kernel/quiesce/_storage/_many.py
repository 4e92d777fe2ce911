"""Making many reads of the ledger."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
_AT_ONCE = 256
_WORTH_A_TRIAL = 32


async def read_many(read: Callable[[str], Awaitable[T]], names: Sequence[str]) -> list[T]:
    """Side by side if they go to a server. A local read costs less than its task would."""
    is_local = len(names) > _WORTH_A_TRIAL and await _answers_at_once(read, names[0])
    found: list[T] = []
    for at in range(0, len(names), _AT_ONCE):
        some = names[at : at + _AT_ONCE]
        if is_local:
            found += [await read(name) for name in some]
            await asyncio.sleep(0)
        else:
            found += await asyncio.gather(*map(read, some))
    return found


async def _answers_at_once(read: Callable[[str], Awaitable[object]], name: str) -> bool:
    """Whether a read ends before the event loop has gone on to anything else."""
    went_on = asyncio.Event()
    asyncio.get_running_loop().call_soon(went_on.set)
    await read(name)
    return not went_on.is_set()
