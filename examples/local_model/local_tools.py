"""A triage that is small enough for a small model: two tools, each with one plain parameter."""

from typing import Literal

from quiesce import Call, Turn, hookimpl, tool


@tool(effect="none")  # It only stages a write, which commits with the turn.
async def label_issue(label: Literal["bug", "docs", "feature", "question"], turn: Turn) -> str:
    """Give the issue its label."""
    turn.state.put(f"labels/{turn.session}", label)
    return f"labelled {label}"


@tool  # It acts on the world, so the journal sees that it happens at most once.
async def tell_team(summary: str) -> str:
    """Send the team a short summary of the issue."""
    print(f"[team channel] {summary!r}", flush=True)
    return "sent"


@hookimpl
def before_call(call: Call) -> None:
    if call.tool.kind == "model":
        print("[asking the model]", flush=True)
