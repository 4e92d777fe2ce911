"""How often a model's first reply is the right call: with an agent's own tools, and with the bundled ones added."""

import argparse
import json
import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import anyio
from demo import own_server

from quiesce import Kernel, Output, tool

CASES = [json.loads(line) for line in (Path(__file__).parent / "prompts.jsonl").read_text().splitlines()]


@tool(effect="none")
async def order_status(order: str) -> str:
    """Look up where an order is."""
    return "shipped"


@tool(effect="none")
async def refund(order: str, euros: int) -> str:
    """Give a customer money back for an order."""
    return "refunded"


@tool(effect="none")
async def check_stock(product: str) -> int:
    """Count how many of a product are in the warehouse."""
    return 3


@tool(effect="none")
async def open_ticket(summary: str, priority: Literal["low", "high"]) -> str:
    """Open a ticket for the support team."""
    return "opened"


@tool(effect="none")
async def send_email(to: str, text: str) -> str:
    """Send an email."""
    return "sent"


OWN = ["order_status", "refund", "check_stock", "open_ticket", "send_email"]


def is_right(case: dict[str, Any], calls: list[dict[str, Any]]) -> bool:
    """One call, to that tool, with each of the case's arguments equal but for case. Free text is not judged."""
    if [call["name"] for call in calls] != [case["tool"]]:
        return False
    given = calls[0].get("arguments", {})
    return all(str(given.get(name)).lower() == str(value).lower() for name, value in case["arguments"].items())


async def first_reply(kernel: Kernel, agent: str, prompt: str) -> tuple[str, list[dict[str, Any]]]:
    async with kernel.stream(f"agent:{agent}", prompt) as stream:
        outputs = [update async for update in stream if isinstance(update, Output)]
    text = "".join(each.data for each in outputs if each.kind == "text")
    return text, [each.data for each in outputs if each.kind == "tool_call"]


async def measure(url: str, model: str, agents: list[str]) -> None:
    shared = {"instructions": "You help the customers of a shop.", "max_steps": 1}
    config = {
        "url": "memory://",
        "worker": {"retries": 0},
        "models": {"default": {"backend": "openai", "base_url": url, "model": model, "max_tokens": 96}},
        "agents": {"own": {**shared, "tools": OWN}, "bundled": shared},
    }
    async with Kernel(config, plugins=[sys.modules[__name__]]) as kernel:
        for agent in agents:
            right = 0
            for case in CASES:
                text, calls = await first_reply(kernel, agent, case["prompt"])
                if is_right(case, calls):
                    right += 1
                else:
                    print(
                        f"  {case['prompt']!r}: {[(call['name'], call.get('arguments')) for call in calls] or text!r}"
                    )
            print(f"{agent} tools: {right} of {len(CASES)} right", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", help="a server that is already running, in place of server.py")
    parser.add_argument("--model", default="smollm2")
    parser.add_argument("--only", choices=["own", "bundled"])
    options = parser.parse_args()
    os.environ["OPENAI_API_KEY"] = ""
    logging.getLogger("quiesce").setLevel(logging.CRITICAL)  # each turn is stopped after its first step
    with nullcontext(options.base_url) if options.base_url else own_server(options.model) as url:
        anyio.run(measure, url, options.model, [options.only] if options.only else ["own", "bundled"])


if __name__ == "__main__":
    main()
