"""The triage agent's tools, and the typed store behind them."""

from typing import Literal

import msgspec

from quiesce import Turn, tool
from quiesce.contracts.stores import Collection, Stores

Label = Literal["bug", "docs", "feature", "question"]


class Ticket(msgspec.Struct):
    number: int
    title: str
    label: Label


TICKETS = Collection("tickets", Ticket)


@tool(effect="none")
async def find_similar(label: Label, turn: Turn, stores: Stores) -> list[Ticket]:
    """List the tickets that already have a label."""
    tickets = await stores.open(turn, TICKETS).scan()
    return [ticket for ticket in tickets.values() if ticket.label == label]


@tool(effect="none")  # It only stages writes, which commit with the turn.
async def file_ticket(ticket: Ticket, turn: Turn, stores: Stores) -> str:
    """File a ticket for an issue."""
    stores.open(turn, TICKETS).put(str(ticket.number), ticket)
    turn.state.add(f"counts/{ticket.label}")
    turn.emit("tickets.filed", ticket)
    return "filed"


@tool  # It acts on the world, so the journal sees that it happens at most once.
async def tell_team(text: str) -> str:
    """Post a message in the team's channel."""
    print(f"[team channel] {text!r}")
    return "posted"
