"""Filling a large ledger quickly."""

import time

import msgspec

from quiesce import Event, Kernel, TurnRecord
from quiesce._kernel import core_of
from quiesce._storage._ledger import Batch
from quiesce._values._records import CURSOR, EVENTS, SESSION, STATE, Edge, Head, Usage

SCOPES = 100
DAY = 86_000


async def write(kernel, count, add):
    """Straight into the ledger, which is a hundred times faster than by turns."""
    positions = {}
    for start in range(0, count, 400):
        batch = Batch(durable=False)
        for number in range(start, min(start + 400, count)):
            add(batch, number)
        positions = await core_of(kernel).runtime.ledger.commit(batch)
    return positions


async def add_sessions(kernel: Kernel, count):
    """Each has one turn, for an event of the last day, and one of 100 scopes."""
    encode = msgspec.json.encode
    now = time.time()

    def add(batch, number):
        at = now - DAY * (1 - number / count)
        scope = f"tenant-{number % SCOPES}"
        event = Event("tickets.opened", number, f"event-{number}", at)
        usage = [Usage("model:default", {"input_tokens": 900})]
        status = "committed" if number % 50 else "cancelled"
        turn = TurnRecord(f"turn-{number}", 1, "agent:default", event, status, at + 1, scope, usage=usage)
        batch.appends += [(f"{SESSION}ticket-{number}", encode(Edge(Head(0, 1, scope), turn))), (EVENTS, encode(event))]

    routed = (await write(kernel, count, add))[EVENTS]
    await write(kernel, 1, lambda batch, _: batch.puts.update({CURSOR: b"%d" % routed}))


async def add_rows(kernel: Kernel, count):
    """To the store `orders`, with no index."""

    def add(batch, number):
        row = {"version": 1, "key": f"{number:06}", "value": {"cents": number, "city": f"city-{number % 7}"}}
        batch.puts[f"{STATE}stores/orders/{number:06}"] = msgspec.json.encode({"value": row})

    await write(kernel, count, add)
