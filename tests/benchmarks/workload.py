"""Workload W1 and how it is measured, for quiesce and every peer alike. It needs only the standard library.

In each turn the model calls `add` five times, one call a step, passing each result to the next, and then replies "5".
"""

import argparse
import asyncio
import json
import os
import resource
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

PROMPT = "count"
STEPS = 5
MESSAGES_A_TURN = 2 * (STEPS + 1)
WARM_UP = 3
LAST_TURNS = 5
MODEL = "claude-sonnet-5-6"
DUMMY_KEY = "dummy-key-for-loopback"

_DROPPED = ("ANTHROPIC_", "OPENAI_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "DBOS_", "OTEL_", "QUIESCE_")
_OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}

counts = Counter()


def go_offline():
    """Keep keys, endpoints and telemetry settings from this process and its children."""
    for name in [name for name in os.environ if name.startswith(_DROPPED)]:
        del os.environ[name]
    os.environ.update(_OFFLINE)


async def add(a: int, b: int) -> int:
    """Add two integers."""
    counts["tool"] += 1
    return a + b


async def next_arguments(messages, last_result, latency_ms=0):
    """One step of the scripted model: the arguments for `add`, or None when it is time to reply."""
    counts["model"] += 1
    counts["messages"] = len(messages)
    if latency_ms:
        await asyncio.sleep(latency_ms / 1000)
    total = int(last_result or 0)
    return None if total == STEPS else {"a": total, "b": 1}


def loopback_url(flags):
    return f"http://127.0.0.1:{flags.loopback}"


def size_of(database):
    """The database's pages, those still in its write-ahead log included."""
    if not database.exists():
        return 0
    with closing(sqlite3.connect(database)) as db:
        return db.execute("PRAGMA page_count").fetchone()[0] * db.execute("PRAGMA page_size").fetchone()[0]


def memory_mib(field):
    """Linux's `VmRSS` or `VmHWM`. The peak of `getrusage` is the second choice, as it counts the parent's too."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition(f"{field}:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


class Stopwatch:
    def __enter__(self):
        self._wall, self._cpu = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *_):
        self.ms, self.cpu_ms = (time.perf_counter() - self._wall) * 1000, (time.process_time() - self._cpu) * 1000


def _take_counts(flags):
    """What has been counted since the last time, here and by the loopback server."""
    taken = counts.copy()
    counts.clear()
    if flags.loopback:
        with closing(HTTPConnection("127.0.0.1", flags.loopback)) as connection:
            connection.request("GET", "/counts")
            taken.update(json.load(connection.getresponse()))
    return taken


async def _measure(open_agent, flags, database):
    length = flags.history + 1
    sessions = {f"session-{at}": min(length, flags.turns - at) for at in range(0, flags.turns, length)}
    unstarted, watches = iter(sessions), {session: [] for session in sessions}

    async def timed_turn(session):
        with Stopwatch() as watch:
            answer = await run_turn(session)
        assert answer == str(STEPS), answer
        return watch

    async def client():
        for session in unstarted:
            for _ in range(sessions[session]):
                watches[session].append(await timed_turn(session))

    async with open_agent(flags, database) as run_turn:
        for number in range(WARM_UP):
            await timed_turn(f"warm-up-{number}")
        _take_counts(flags)
        size, memory = size_of(database), memory_mib("VmRSS")
        with Stopwatch() as whole:
            await asyncio.gather(*(client() for _ in range(flags.concurrency)))
        growth, seen = size_of(database) - size, _take_counts(flags)
    assert (seen["tool"], seen["model"]) == (STEPS * flags.turns, (STEPS + 1) * flags.turns), seen
    assert seen["messages"] in {MESSAGES_A_TURN * turns - 1 for turns in sessions.values()}, f"history is cut: {seen}"

    latencies = sorted(watch.ms for session in watches.values() for watch in session)
    figures = {
        "turns_per_s": flags.turns * 1000 / whole.ms,
        "p50_ms": statistics.median(latencies),
        "p99_ms": latencies[-(len(latencies) // 100) - 1],
        "cpu_ms_per_turn": whole.cpu_ms / flags.turns,
        "bytes_stored": growth,
        "wall_s": whole.ms / 1000,
        "warm_rss_mb": memory,
        "peak_rss_mb": memory_mib("VmHWM"),
        "sessions": len(sessions),
        "last_prompt_messages": seen["messages"],
    }
    if flags.loopback:
        figures["server_cpu_ms_per_turn"] = seen["cpu_ms"] / flags.turns
    longest = [session for session in watches.values() if len(session) == min(length, flags.turns)]
    ends = {"first": [turns[0] for turns in longest], "last": [w for turns in longest for w in turns[-LAST_TURNS:]]}
    for unit in ("ms", "cpu_ms") if flags.concurrency == 1 else ():
        figures |= {f"{end}_{unit}": statistics.median(getattr(w, unit) for w in ends[end]) for end in ends}
    return {name: round(value, 3) for name, value in figures.items()}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--turns", type=positive, default=200, help="measured turns in all")
    flags.add_argument("--history", type=int, default=0, help="earlier turns that a session grows to")
    flags.add_argument("--concurrency", type=positive, default=1, help="sessions at once")
    flags.add_argument("--latency-ms", type=float, default=0, help="delay of each scripted model call")
    flags.add_argument("--loopback", type=positive, metavar="PORT", help="ask loopback.py, through the Anthropic SDK")
    return flags


def run(open_agent, flags, **labels):
    """Print one line of JSON. `open_agent(flags, database)` yields a function that runs a turn and returns its text."""
    go_offline()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(labels | asyncio.run(_measure(open_agent, flags, Path(folder) / "state.db"))))
