"""Whole turns on a live model: prefetched results, typed output, a composed program, and the skills compiler."""

import argparse
import logging
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import anyio
import msgspec
from demo import own_server

from quiesce import Committed, Config, Kernel, Output, tool

CUSTOMERS = {"Ann": ["A17", "A18"], "Bob": ["B31", "B32"], "Eve": ["E50", "E51"], "Raj": ["R7", "R8"]}
CUSTOMERS |= {"Mei": ["M22", "M23"], "Tom": ["T64", "T65"]}
DELAYED = {"A18", "B31", "E51", "R7", "M23", "T64"}
MESSAGES = {
    "I was charged twice for order A17. Please fix this today!": ("billing", "A17"),
    "Order B31 still has not arrived.": ("delivery", "B31"),
    "The lamp in order E50 came with a cracked shade.": ("damage", "E50"),
    "Why does my invoice for R8 show a fee of 4 euros?": ("billing", "R8"),
}
SUMS = {"Ann": 35, "Bob": 63, "Eve": 101}
_PROCEDURE = "Call find_customer with the name. Then check each of their orders with order_status, and answer."
Models = dict[str, Any]


class Ticket(msgspec.Struct):
    kind: Literal["billing", "delivery", "damage"]
    order: str


class Customer(msgspec.Struct):
    orders: list[str]


@tool(effect="none")
async def find_customer(name: str) -> Customer:
    """Look up a customer, with the ids of their orders."""
    return Customer(CUSTOMERS[name])


@tool(effect="none")
async def order_status(order: str) -> str:
    """Look up where an order is."""
    return "delayed" if order in DELAYED else "delivered"


@tool(effect="none")
async def order_euros(order: str) -> int:
    """What an order cost."""
    return int(order[1:])


def kernel_of(models: Models, **agent: Any) -> Kernel:
    agents = {"default": {"instructions": "You help the customers of a shop.", "max_steps": 6, **agent}}
    config = {"url": "memory://", "worker": {"retries": 0, "deadline": 3600}, "models": models, "agents": agents}
    return Kernel(config, plugins=[sys.modules[__name__]])


async def turn(kernel: Kernel, prompt: str) -> tuple[Any, list[str]]:
    """Its answer or its error, and the tools that the model asked for."""
    async with kernel.stream("agent:default", prompt) as stream:
        calls = [each.data async for each in stream if isinstance(each, Output) and each.kind == "tool_call"]
        ending = await stream.ending()
    answer = ending.result if isinstance(ending, Committed) else {"text": str(getattr(ending, "error", ending))}
    print(f"  {prompt!r}: {[(call['name'], call.get('arguments')) for call in calls]} {answer}", flush=True)
    return answer, [call["name"] for call in calls]


async def prefetch(models: Models) -> None:
    """A scripted model teaches the rule, so that the live one is tried only on using it."""
    calls = [[{"name": "find_customer", "arguments": {"name": "Ann"}}]]
    calls += [[{"name": "order_status", "arguments": {"order": order}}] for order in CUSTOMERS["Ann"]]
    teacher = {"backend": "scripted", "steps": [{"calls": each} for each in calls]}
    agent = {"tools": ["find_customer", "order_status"], "instructions": _PROCEDURE}
    for is_on in (True, False):
        async with kernel_of({**models, "teacher": teacher}, prefetch=is_on, **agent) as kernel:
            await kernel.run("agent:default", "Go", context={"model": "teacher"})
            right = 0
            asked = 0
            for name, orders in CUSTOMERS.items():
                answer, called = await turn(kernel, f"I am {name}. Which of my orders is delayed?")
                right += _said_to_be_delayed(answer["text"], orders) == DELAYED.intersection(orders)
                asked += called.count("order_status")
        print(f"prefetch = {is_on}: {right} of {len(CUSTOMERS)} right; the model asked for {asked} orders")


def _said_to_be_delayed(text: str, orders: list[str]) -> set[str]:
    clauses = [clause for clause in re.split(r"[.,;\n]| and | while | but ", text) if "delayed" in clause]
    return {order for order in orders for clause in clauses if order in clause and " not " not in clause}


async def typed(models: Models) -> None:
    async with kernel_of(models, tools=[], output=Ticket, instructions="Classify the message.") as kernel:
        answers = [(await turn(kernel, message))[0].get("output") for message in MESSAGES]
    wanted = [{"kind": kind, "order": order} for kind, order in MESSAGES.values()]
    print(
        f"typed output: {sum(one == other for one, other in zip(answers, wanted, strict=True))} of {len(wanted)} right"
    )


async def compose(models: Models) -> None:
    right = 0
    async with kernel_of(models, tools=["compose", "find_customer", "order_euros"], max_steps=4) as kernel:
        for name, euros in SUMS.items():
            answer, called = await turn(kernel, f"Use compose to add up what the orders of {name} cost.")
            right += set(called) == {"compose"} and str(euros) in answer["text"]
    print(f"compose: {right} of {len(SUMS)} right")


async def compiler(models: Models) -> None:
    loaded = Config.load(Path(__file__).parent.parent / "compile_skill/quiesce.toml")
    settings = {"url": "memory://", "models": models, "worker": {"retries": 0, "deadline": 3600}}
    async with Kernel(Config({**loaded.data, **settings}, path=loaded.path)) as kernel:
        ending = await kernel.run("compiler.compile", {"skill": "count-fixes"}, through_waits=True)
    print("compiler:", "compiled" if isinstance(ending, Committed) else ending)


TRIALS = {trial.__name__: trial for trial in (prefetch, typed, compose, compiler)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", help="a server that is already running, in place of server.py")
    parser.add_argument("--model", default="smollm3")
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=[*TRIALS])
    options = parser.parse_args()
    os.environ["OPENAI_API_KEY"] = ""
    logging.getLogger("quiesce").setLevel(logging.CRITICAL)
    with nullcontext(options.base_url) if options.base_url else own_server(options.model) as url:
        model = {"backend": "openai", "base_url": url, "model": options.model, "max_tokens": 600, "timeout": 3600}
        model["output"] = "instructions"  # the server enforces no schema
        for name in options.only:
            anyio.run(TRIALS[name], {"default": model})


if __name__ == "__main__":
    main()
