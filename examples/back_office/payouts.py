"""The workflow, and a stand-in for the bank that writes each request to a file."""

import json
import os
import time

import anyio
import msgspec

from quiesce import CallError, Event, Turn, handler, on, tool
from quiesce.contracts.control import Children

DAY = 86400


class Payment(msgspec.Struct):
    supplier: str
    cents: int


class Run(msgspec.Struct):
    run: str
    payments: list[Payment]


@on("office.payouts.due", session="run-{data.run}")
async def payout_run(turn: Turn, event: Event, children: Children) -> dict[str, int]:
    run = event.data_as(Run)
    turn.undo("release_funds", {"run": run.run})  # first, so that it covers a reservation that is cut short
    await turn.call("reserve_funds", {"run": run.run, "cents": sum(payment.cents for payment in run.payments)})
    await turn.wait(f"signed/{run.run}", timeout=3 * DAY)
    outcomes = await children.map(turn, "payouts.pay", run.payments, limit=10, partial=True)
    failed = sum(isinstance(outcome, CallError) for outcome in outcomes)
    return {"paid": len(outcomes) - failed, "failed": failed}


@handler
async def pay(turn: Turn, event: Event) -> None:
    await turn.call("transfer", event.data)
    turn.state.add("payments")


def tell_bank(what: str, **fields: object) -> None:
    with open(os.environ.get("BANK_FILE", "bank.jsonl"), "a") as file:
        print(json.dumps({"what": what, "time": time.time(), "worker": os.getpid(), **fields}), file=file)


@tool
async def reserve_funds(run: str, cents: int) -> None:
    """Set money aside for a run."""
    tell_bank("reserve", run=run, cents=cents)


@tool
async def release_funds(run: str) -> None:
    """Give back what a run has not spent."""
    tell_bank("release", run=run)


@tool(effect="idempotent")
async def transfer(turn: Turn, supplier: str, cents: int) -> None:
    """Pay a supplier. The bank pays once for each key."""
    tell_bank("begin", key=turn.idempotency_key, supplier=supplier, cents=cents)
    try:
        await anyio.sleep(0.1)
    finally:
        tell_bank("end", key=turn.idempotency_key)
