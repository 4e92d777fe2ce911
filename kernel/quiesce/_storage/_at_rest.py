"""Reading many sessions at once. In a large ledger nearly all are at rest, and the last record says all about those."""

from collections.abc import Iterator, Sequence

import msgspec

from .._values._decoding import decode_session
from .._values._records import INBOX, SESSION, Edge
from ._runtime import Runtime

AT_ONCE = 100


def pages_of(names: Sequence[str]) -> Iterator[Sequence[str]]:
    for at in range(0, len(names), AT_ONCE):
        yield names[at : at + AT_ONCE]


async def last_edges(runtime: Runtime, names: Sequence[str]) -> dict[str, Edge]:
    """Of those sessions whose last record ends a turn, and that have nothing queued. Each turn has its position."""
    lasts = await runtime.last_of_each([prefix + name for name in names for prefix in (SESSION, INBOX)])
    edges = {}
    for name, last, queued in zip(names, lasts[::2], lasts[1::2], strict=True):
        if last is None:
            continue
        record = decode_session(last.value)
        if isinstance(record, Edge) and (queued is None or queued.position <= record.head.cursor):
            edges[name] = Edge(record.head, msgspec.structs.replace(record.turn, position=last.position))
    return edges
