"""Workload W1 through the real agent loop, with the default plugins and a scripted model.

Each turn makes six model calls and five calls to `add`. With --durable the ledger is SQLite at full sync.
"""

import argparse
import asyncio
import json
import os
import resource
import sqlite3
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from quiesce import Committed, Kernel, tool
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply

STEPS = 5
WARM_UP = 3


def build_kernel(flags, database, counts):
    @tool(effect=flags.effect)
    async def add(a: int, b: int) -> int:
        """Add two integers."""
        counts["tool"] += 1
        return a + b

    def model(request):
        counts["model"] += 1
        counts["messages"] = len(request.messages)
        last = request.messages[-1].content[0]
        total = int(last.content) if isinstance(last, ToolResult) else 0
        if total == STEPS:
            return Reply(Message("assistant", [Text(str(total))]))
        call = ToolCall(f"call_{len(request.messages)}", "add", {"a": total, "b": 1})
        return Reply(Message("assistant", [call]), "tool_calls")

    config = {
        "url": f"sqlite:///{database}" if flags.durable else "memory://",
        "worker": {"concurrency": max(flags.concurrency, 128)},
        "models": {"default": {"backend": "scripted", "function": model, "latency": flags.latency_ms / 1000}},
    }
    return Kernel(config, plugins=[SimpleNamespace(__name__="w1", add=add)])


def size_of(database):
    if not database.exists():
        return 0
    with closing(sqlite3.connect(database)) as db:
        return db.execute("PRAGMA page_count").fetchone()[0] * db.execute("PRAGMA page_size").fetchone()[0]


class Stopwatch:
    def __enter__(self):
        self._wall, self._cpu = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *_):
        self.ms, self.cpu_ms = (time.perf_counter() - self._wall) * 1000, (time.process_time() - self._cpu) * 1000


async def run_workload(flags, database):
    counts, turns, length = Counter(), [], flags.history + 1
    sessions = iter([(f"session-{at}", min(length, flags.turns - at)) for at in range(0, flags.turns, length)])

    async def one_turn(session):
        with Stopwatch() as watch:
            ending = await kernel.run("agent:default", "count", session=session)
        assert isinstance(ending, Committed) and ending.result["text"] == str(STEPS), ending
        return watch

    async def client():
        for session, count in sessions:
            for _ in range(count):
                turns.append(await one_turn(session))

    async with build_kernel(flags, database, counts) as kernel:
        for number in range(WARM_UP):
            await one_turn(f"warm-up-{number}")
        counts.clear()
        size = size_of(database)
        with Stopwatch() as whole:
            await asyncio.gather(*(client() for _ in range(flags.concurrency)))
        growth = size_of(database) - size
    assert (counts["tool"], counts["model"]) == (STEPS * flags.turns, (STEPS + 1) * flags.turns), counts

    latencies = sorted(turn.ms for turn in turns)
    figures = {
        "turns_per_s": flags.turns * 1000 / whole.ms,
        "p50_ms": statistics.median(latencies),
        "p99_ms": latencies[-(len(latencies) // 100) - 1],
        "cpu_ms_per_turn": whole.cpu_ms / flags.turns,
        "bytes_stored": growth,
        "wall_s": whole.ms / 1000,
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "last_prompt_messages": counts["messages"],
    }
    for unit in ("ms", "cpu_ms") if flags.concurrency == 1 else ():
        figures[f"first_{unit}"] = getattr(turns[0], unit)
        figures[f"last_{unit}"] = statistics.median(getattr(turn, unit) for turn in turns[-5:])
    return {"peer": "quiesce", "durable": flags.durable} | {name: round(value, 2) for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200, help="measured turns in all")
    parser.add_argument("--history", type=int, default=0, help="earlier turns that a session grows to")
    parser.add_argument("--concurrency", type=int, default=1, help="sessions at once")
    parser.add_argument("--latency-ms", type=float, default=0, help="delay of each model call")
    parser.add_argument("--durable", action=argparse.BooleanOptionalAction, default=False)
    parser.add_argument("--effect", choices=["none", "idempotent", "once"], default="none", help="of the tool")
    flags = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(run_workload(flags, Path(folder) / "state.db"))))


if __name__ == "__main__":
    main()
