"""A small shop with an agent, and `quiesce ui` serving it."""

import json
import subprocess
from contextlib import contextmanager

import httpx2

from tests.support import QUIESCE

CONFIG = '''
plugins = ["./shop.py"]
worker = { retries = 0 }
permissions = { ask = ["refund"] }
plugin = { inspector = { record = true } }
agents.default = { instructions = "You help the support team of a shop. Keep order data out of the conversation." }

[models.default]
backend = "scripted"
latency = 0.02

[[models.default.steps]]
when = "late"
text = "I will check each region in one program."
calls = [{ name = "compose", arguments = { code = """
late = []
for region in ["north", "south", "west"]:
    found = await orders(region=region)
    late += [o["id"] for o in found if o["days"] > 38]
await flag(ids=late)
late""" } }]

[[models.default.steps]]
when = "late"
text = "Three orders are late, and I have flagged them: $result"

[[models.default.steps]]
when = "Refund (?P<id>.+)"
calls = [{ name = "refund", arguments = { order = "$id" } }]
'''

SHOP = '''
from typing import Any

import anyio

from quiesce import Event, Turn, on, tool


@tool(effect="none")
async def orders(region: str) -> list[dict[str, Any]]:
    """List a region's open orders."""
    await anyio.sleep(0.02)
    return [dict(id=region[0].upper() + str(1000 + n), days=n, item="Walnut desk lamp") for n in range(40)]


@tool(effect="none")
async def flag(ids: list[str], turn: Turn) -> int:
    """Flag orders."""
    turn.state.put("flagged", ids)
    turn.emit("orders.flagged", ids)
    return len(ids)


@tool
async def refund(order: str) -> str:
    """Refund an order."""
    with open("refunds", "a") as file:
        file.write(order)
    return "Refunded " + order


@on("orders.flagged", session="stock")
async def count(turn: Turn, event: Event) -> list:
    seen = await turn.state.get("seen", 0)
    turn.state.put("seen", seen + 1)
    turn.emit("stock.counted")
    return [seen, turn.now()]


@on("stock.counted", session="report")
async def report(turn: Turn, event: Event) -> None:
    pass
'''


def write_project(folder, settings=""):
    (folder / "quiesce.toml").write_text(settings + CONFIG)
    (folder / "shop.py").write_text(SHOP)


@contextmanager
def serving(folder, *flags):
    """Yields the printed link, and a client that holds its token."""
    with subprocess.Popen([*QUIESCE, "ui", *flags], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            link = process.stdout.readline().strip()
            base, token = link.split("#token=")
            headers = {"authorization": f"Bearer {token}"}
            with httpx2.Client(base_url=f"{base}api/", headers=headers, timeout=60, trust_env=False) as client:
                yield link, client
        finally:
            process.terminate()
    assert process.returncode == 0


def say(client, data, session, **more):
    """Stream a turn, and return its updates."""
    response = client.post("stream", json={"data": data, "session": session, **more})
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n") if line]
