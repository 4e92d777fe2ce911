"""The plugin of the deployment that the console's tests look at."""

from collections import Counter
from decimal import Decimal

import anyio
import msgspec

from quiesce import Event, Kernel, Turn, handler, on, tool
from quiesce.contracts.control import Approvals, Children
from quiesce.contracts.stores import Collection, Stores

BIG = 1234567890123456789


class Order(msgspec.Struct):
    customer: str
    cents: int
    account: int = BIG
    note: str = ""


@tool
async def refund(order: str, account: int, done: Counter) -> str:
    """Refund an order."""
    done[order] += 1
    return f"Refunded {order} to {account}"


@tool(effect="none")
async def hold(key: str, kernel: Kernel) -> str:
    """Stay at work until a key is set."""
    while (value := await kernel.get(key)) is None:
        await anyio.sleep(0.02)
    return value


@tool(effect="none")
async def orders(region: str) -> list[dict]:
    """List a region's open orders."""
    await anyio.sleep(0.02)
    return [{"id": f"{region[0].upper()}{1000 + days}", "days": days, "item": "Walnut lamp"} for days in range(40)]


@tool
async def print_label(kernel: Kernel) -> None:
    """Print a label."""
    if jam := await kernel.get("jam"):
        raise OSError(jam)


@handler(name="ship", retries=1)
async def ship(turn: Turn, event: Event) -> str:
    if fault := await turn.state.get("fault"):
        raise ConnectionError(f"{fault} for parcel {event.data}")
    return "shipped at last"


@handler(name="label")
async def label(turn: Turn) -> None:
    await turn.call("print_label")


@handler(name="await")
async def await_key(turn: Turn, event: Event) -> object:
    return await turn.wait(event.data)


@handler(name="delegate")
async def delegate(turn: Turn, event: Event, children: Children) -> object:
    return await children.run(turn, "await", event.data)


@handler(name="settle")
async def settle(turn: Turn, desk: Approvals) -> object:
    verdict = await desk.ask(turn, "unknown", "refund", {"order": "U1"})
    return [verdict.outcome, verdict.answer]


@handler(name="stock")
async def stock(turn: Turn, event: Event, stores: Stores) -> None:
    rows = stores.open(turn, Collection("orders", Order))
    for number in range(*event.data):
        rows.put(
            f"A/{number:04}", Order(("Ada", "Bo", "Cy")[number % 3], 250 * number, note="gift wrap " * (number % 9))
        )


@on("orders.placed", session="order-{data.id}")
async def placed(turn: Turn, event: Event) -> None:
    turn.state.put("last-order", event.data)
    turn.emit("orders.packed", event.data)


@on("orders.packed", session="dispatch")
async def packed() -> None: ...


@on("payouts.due", session="payouts")
async def pay_out(turn: Turn, event: Event) -> None:
    await turn.call("refund", {"order": event.data["order"], "account": 1})


@on("parcels.ready", session="depot")
async def load(turn: Turn) -> None:
    if fault := await turn.state.get("fault"):
        raise ConnectionError(fault)


@handler(name="spend")
async def spend(turn: Turn, event: Event) -> None:
    turn.record_usage(**event.data)


class Invoice(msgspec.Struct):
    total: Decimal


@handler(name="invoice")
async def invoice(turn: Turn, event: Event, stores: Stores) -> None:
    rows = stores.open(turn, Collection("invoices", Invoice))
    for key, total in event.data.items():
        rows.put(key, Invoice(Decimal(total)))
