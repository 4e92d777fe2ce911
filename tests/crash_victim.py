"""An agent on SQLite. Run as a script, it kills itself with SIGKILL at a chosen step of its turn."""

import json
import os
import secrets
import signal
import sys
import time
from contextlib import asynccontextmanager
from importlib.metadata import entry_points
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import anyio
import msgspec

from quiesce import Config, Kernel, Turn, tool
from quiesce.contracts.messages import Text, ToolCall
from quiesce.drivers import sqlite

NEEDED = ("agent", "catalogue", "models", "scripted")  # a hundred processes start, so they import no more
PLAN = [["charge"], ["upload", "mail", "lookup"], ["mail"], []]  # the calls of each reply


@asynccontextmanager
async def open_agent(folder, *, kill_at=None, reword=False, instructions="old", lease=600, later=0):
    """`later` moves the ledger's clock on, which ends a dead worker's lease without a wait."""
    steps = count()

    def reach(what, **facts):
        with (folder / "trace").open("a") as trace:
            trace.write(json.dumps({"what": what, **facts}) + "\n")
        if next(steps) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def effect(name, kind):
        @tool(name=name, effect=kind)
        async def act(turn: Turn, step: int, words: str) -> str:
            turn.state.add(f"done/{name}-{step}")
            reach("start", tool=name, step=step, effect=kind, key=turn.idempotency_key, words=words)
            await anyio.lowlevel.checkpoint()
            reach("finish", tool=name, step=step)
            return words

        return act

    def model(request):
        prompts = [message.text for message in request.messages if message.role == "user" and message.text]
        step = sum(message.role == "assistant" for message in request.messages)
        reach("model", step=step, request=msgspec.to_builtins(request))
        if len(prompts) > 1 or not PLAN[step]:
            return f"answered {prompts[-1]}"
        words = secrets.token_hex(4) if reword else request.instructions
        return [Text(words), *(ToolCall(f"{n}-{step}-{words}", n, {"step": step, "words": words}) for n in PLAN[step])]

    kinds = {"charge": "once", "mail": "once", "upload": "idempotent", "lookup": "none"}
    shop = SimpleNamespace(__name__="shop", **{name: effect(name, kind) for name, kind in kinds.items()})
    config = Config(
        {
            "url": f"sqlite:///{folder}/state.db",
            "disabled": [p.name for p in entry_points(group="quiesce") if p.name not in NEEDED],
            "worker": {"lease": lease, "max_deaths": 20},
            "models": {"default": {"backend": "scripted", "function": model}},
            "agents": {"default": {"instructions": instructions, "tools": list(kinds)}},
        }
    )
    async with sqlite.connect(config, clock=lambda: time.time() + later) as driver:
        real_commit = driver.ledger.commit

        async def commit(batch):
            if not any(log.startswith(("inbox/", "session/")) for log, _ in batch.appends):
                return await real_commit(batch)
            reach("before commit")
            positions = await real_commit(batch)
            reach("after commit")
            return positions

        driver.ledger.commit = commit
        async with Kernel(config, plugins=[shop], driver=driver) as kernel:
            yield kernel


async def ask(kernel, prompt):
    return await kernel.run("agent:default", prompt, session="s", id=prompt)


async def main(folder, options):
    async with open_agent(Path(folder), **json.loads(options)) as kernel:
        await ask(kernel, "first")


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
