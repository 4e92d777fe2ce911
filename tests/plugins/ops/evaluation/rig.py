"""A shop whose scripted model makes the calls that its prompt lists."""

import json
from pathlib import Path

import pytest

SHOP = """
import json, pathlib, anyio
from typing import TypedDict
from quiesce import CallError, Turn, provide, tool
from quiesce.contracts.evaluation import Score, Scorer
from quiesce.contracts.messages import ToolCall

class Receipt(TypedDict):
    id: str
    euros: int

@tool(effect="none", meta={"price": 0.5})
async def look_up(order: str, archived: bool = False) -> str:
    print("looking")
    return "shipped"

@tool
async def refund(order: str, euros: int = 1) -> Receipt:
    pathlib.Path("refunded").write_text(order)
    return Receipt(id="real", euros=euros)

@tool(effect="none")
async def settle(turn: Turn, order: str) -> Receipt:
    return await turn.call("refund", {"order": order})

@tool(effect="none")
async def note(turn: Turn, text: str) -> list[str]:
    turn.state.append("notes", text)
    return await turn.state.get("notes")

@tool(effect="none")
async def stall() -> None:
    await anyio.sleep(60)

@tool(effect="none")
async def meet() -> None:
    with pathlib.Path("arrived").open("a") as file:
        file.write("x")
    while len(pathlib.Path("arrived").read_text()) < 3:
        await anyio.sleep(0.001)

@tool(effect="none")
async def count() -> int:
    with pathlib.Path("count").open("a") as file:
        return file.write("x") and file.tell()

class Brief:
    async def score(self, run, settings):
        return Score(len(run.text) <= settings, f"{len(run.text)} characters, after {len(run.calls)} calls")

@provide
def brief() -> Scorer:
    return Brief()

def model(request):
    last = request.messages[-1]
    if request.isolated:
        return "It shipped.\\n**PASS**" if "result: shipped" in last.text else "Nothing was looked up. FAIL"
    if not last.text:
        return " ".join(block.content for block in last.content)
    if last.text == "break":
        raise CallError("the model is down", retry=False)
    if request.instructions == "Do nothing." or not last.text.startswith("[["):
        return last.text
    return [ToolCall("", name, arguments) for name, arguments in json.loads(last.text)]
"""
CONFIG = """
plugins = ["shop.py"]
[agents.default]
[agents.lazy]
instructions = "Do nothing."
[agents.typed]
output = { type = "object" }
[models.default]
backend = "scripted"
function = "shop:model"
price = { input = 1000000, output = 1000000 }
"""


def ask(name, **arguments):
    return json.dumps([[name, arguments]])


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.fixture
def evaluate(command):
    """Gives the report of a run of some cases."""
    Path("shop.py").write_text(SHOP)
    Path("quiesce.toml").write_text(CONFIG)

    def run(cases, *options, status=0):
        Path("cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
        return json.loads(command("eval", "cases.jsonl", "--json", "--parallel", 1, *options, status=status).stdout)

    return run


def reasons(report):
    return [" | ".join(case["runs"][0]["failures"]) or case["runs"][0]["error"] for case in report["cases"]]
