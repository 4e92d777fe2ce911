"""Workload W1 through the real agent loop, with the default plugins and a scripted model.

Each turn makes six model calls and five calls to `add`. With --durable the ledger is SQLite at full sync.
"""

import argparse
import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

import workload

from quiesce import Committed, Kernel, tool
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply


async def scripted(request):
    last = request.messages[-1].content[0]
    arguments = await workload.next_arguments(request.messages, isinstance(last, ToolResult) and last.content)
    if arguments is None:
        return Reply(Message("assistant", [Text(last.content)]))
    return Reply(Message("assistant", [ToolCall(f"call_{len(request.messages)}", "add", arguments)]), "tool_calls")


def model_settings(flags):
    if not flags.loopback:
        return {"backend": "scripted", "function": scripted, "latency": flags.latency_ms / 1000}
    os.environ["LOOPBACK_KEY"] = workload.DUMMY_KEY
    url = workload.loopback_url(flags)
    return {"backend": "anthropic", "model": workload.MODEL, "base_url": url, "api_key_env": "LOOPBACK_KEY"}


@asynccontextmanager
async def open_agent(flags, database):
    config = {
        "url": f"sqlite:///{database}" if flags.durable else "memory://",
        **({"url": flags.nats, "nats": {"namespace": f"w{os.getpid()}"}} if flags.nats else {}),
        **({"url": flags.postgres} if getattr(flags, "postgres", None) else {}),
        "worker": {"concurrency": max(flags.concurrency, 128)},
        "models": {"default": model_settings(flags)},
    }
    if flags.history >= 150:  # or the default budget would have a summary replace the history that is being measured
        config["plugin"] = {"compaction": {"budget": 1000 * (flags.history + 1)}}

    async def run_turn(session):
        ending = await kernel.run("agent:default", workload.PROMPT, session=session)
        assert isinstance(ending, Committed), ending
        return ending.result["text"]

    plugin = SimpleNamespace(__name__="w1", add=tool(effect=flags.effect)(workload.add))
    async with Kernel(config, plugins=[plugin]) as kernel:
        yield run_turn


if __name__ == "__main__":
    parser = workload.parser(__doc__)
    parser.add_argument("--durable", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--nats", metavar="URL", help="keep the ledger on this server")
    parser.add_argument("--postgres", metavar="URL", help="keep the ledger in this database")
    parser.add_argument("--effect", choices=["none", "idempotent", "once"], default="none", help="of the tool")
    flags = parser.parse_args()
    workload.run(open_agent, flags, peer="quiesce", durable=flags.durable)
