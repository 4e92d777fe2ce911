"""The shop's tools. They share the app's pool of connections, and see only their own customer's orders."""

import sqlite3

from database import Pool
from pydantic import BaseModel, Field

from quiesce import CallError, Turn, tool


class Order(BaseModel):
    number: int
    item: str
    euros: int
    status: str


class Refund(BaseModel):
    order: int = Field(gt=0)
    reason: str = Field(max_length=200)


@tool(effect="none")
def find_order(number: int, turn: Turn, pool: Pool) -> Order:
    """Look up one of this customer's orders."""
    with pool.connection() as db:
        return _order(db, turn, number)


@tool
def refund(request: Refund, turn: Turn, pool: Pool) -> Order:
    """Pay an order back."""
    with pool.connection() as db:
        order, key = _order(db, turn, request.order), (turn.context["tenant"], request.order)
        if order.status == "refunded":
            raise CallError(f"order {order.number} has been refunded already")
        db.execute("INSERT INTO refunds VALUES (?, ?, ?)", (*key, request.reason))
        db.execute("UPDATE orders SET status = 'refunded' WHERE tenant = ? AND number = ?", key)
        return _order(db, turn, request.order)


def _order(db: sqlite3.Connection, turn: Turn, number: int) -> Order:
    query = "SELECT * FROM orders WHERE tenant = ? AND customer = ? AND number = ?"
    if row := db.execute(query, (turn.context["tenant"], turn.context["user"], number)).fetchone():
        return Order(**row)
    raise CallError(f"there is no order {number}")
