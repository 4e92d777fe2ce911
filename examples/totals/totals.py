"""Filter and total a large result: once with the model reading every row, and once as a program.

The model is scripted. The tool, the sandbox and the requests are real, and tokens are the requests' bytes over four.
"""

import asyncio
import json
import random
import sys
from typing import Literal, TypedDict

from quiesce import Committed, Kernel, tool
from quiesce.contracts.messages import Block, ToolCall, ToolResult
from quiesce.contracts.model import Request

QUESTION = "How much do our German customers still owe us?"
PROGRAM = """rows = await list_invoices()
sum(row["euros"] for row in rows if row["country"] == "DE" and row["status"] == "open")"""
INVOICES = 1000


class Invoice(TypedDict):
    number: int
    country: str
    status: Literal["open", "paid"]
    euros: int


@tool(effect="none")
async def list_invoices() -> list[Invoice]:
    """Give every invoice of this year."""
    chance = random.Random(0)
    return [
        Invoice(
            number=number,
            country=chance.choice(["DE", "FR", "IT", "PL"]),
            status=chance.choice(["open", "paid", "paid"]),
            euros=chance.randrange(20, 900),
        )
        for number in range(INVOICES)
    ]


def model(request: Request) -> str | list[Block]:
    results = [block.content for block in request.messages[-1].content if isinstance(block, ToolResult)]
    if any(spec.name == "compose" for spec in request.tools):
        return f"They owe {results[0]} euros." if results else [ToolCall("", "compose", {"code": PROGRAM})]
    if not results:
        return [ToolCall("", "list_invoices")]
    rows = json.loads(str(results[0]))  # stands in for a model that adds up perfectly, and for free
    return f"They owe {sum(row['euros'] for row in rows if (row['country'], row['status']) == ('DE', 'open'))} euros."


async def measure(composing: bool) -> tuple[str, int]:
    """The answer, and the tokens that it was billed."""
    config = {
        "url": "memory://",
        "models": {"default": {"backend": "scripted", "function": model}},
        "agents": {"default": {"tools": ["list_invoices", *(["compose"] if composing else [])]}},
    }
    async with Kernel(config, plugins=[sys.modules[__name__]]) as kernel:
        ending = await kernel.run("agent:default", QUESTION)
    assert isinstance(ending, Committed), ending
    return ending.result["text"], int(sum(sum(call.amounts.values()) for call in ending.usage))


async def main() -> None:
    (plain_answer, plain), (answer, composed) = await measure(False), await measure(True)
    assert answer == plain_answer
    print(f"# Composition: filter and total {INVOICES:,} invoices. The model is scripted.\n{QUESTION}\n{answer}\n")
    print(f"billed tokens: {plain:,} call by call, {composed:,} composed ({1 - composed / plain:.1%} saved)")
    print("No model reads the rows, so here the bill itself falls.")


if __name__ == "__main__":
    asyncio.run(main())
