"""The tables that `bench.py` prints. `results[table][runner]` holds the figures of each run."""

from operator import itemgetter

from tables import section, spread
from workload import LAST_TURNS

RATE = {"Turns a second": itemgetter("turns_per_s"), "CPU a turn, ms": itemgetter("cpu_ms_per_turn")}
SERVER = {"The server's CPU a turn, ms": itemgetter("server_cpu_ms_per_turn")}


def growth(run):
    return run["last_ms"] / run["first_ms"]


def print_tables(results, sizes):
    ends = {
        "Turn 1, ms": itemgetter("first_ms"),
        f"Turn {sizes.length}, ms": itemgetter("last_ms"),
        "Times dearer": growth,
        "In CPU alone": lambda run: run["last_cpu_ms"] / run["first_cpu_ms"],
    }

    def table(name, title, method, columns):
        rows = [
            [runner.name, *(spread([pick(run) for run in runs]) for pick in columns.values())]
            for runner, runs in results.get(name, {}).items()
        ]
        if rows:
            section(title, method, ["", *columns], rows)

    table(
        "w1",
        "W1: a fresh session each turn, one at a time",
        f"A turn is six model calls and five tool calls. A run is {sizes.turns} turns, or {sizes.slow_turns} of a peer."
        " Everything is on SQLite at full sync. A peer's plain name is its default durable mode, and only LangGraph"
        " has faster ones.",
        RATE | {"Median turn, ms": itemgetter("p50_ms"), "99th percentile, ms": itemgetter("p99_ms")},
    )
    table(
        "history",
        f"One session of {sizes.length} turns",
        f"Turn {sizes.length} is the median of the last {LAST_TURNS} turns. A peer runs one session. Our turns are"
        f" short enough to drown in noise, so each of our runs is {sizes.long_sessions} sessions, one after another,"
        " with medians over the same turn numbers. Stored is the growth of the database's pages, for each session.",
        ends | {"Stored, kB": lambda run: run["bytes_stored"] / run["sessions"] / 1000},
    )
    table(
        "crowd",
        f"{sizes.crowd} sessions at once, {sizes.latency_ms} ms a model call",
        f"The ideal is {6 * sizes.latency_ms / 1000:g} s. quiesce's `worker.concurrency` is {max(sizes.crowd, 128)}"
        " here, and 128 by default. Memory is the whole process's peak resident size.",
        {"Seconds": itemgetter("wall_s"), "Peak memory, MiB": itemgetter("peak_rss_mb")},
    )
    table(
        "startup",
        "Start-up",
        "A fresh process, from launch to exit, with bytecode compiled. `run` makes a durable turn with one tool call,"
        " in the project that `quiesce init` writes. A peer only imports its agent and its SQLite store.",
        {"Seconds": itemgetter("wall_s")},
    )
    table(
        "sdk",
        "W1 through the Anthropic SDK",
        f"{sizes.sdk_turns} fresh sessions, against a server in another process on loopback. quiesce and the floor"
        " stream each reply; the peers take it whole, as they do by default. The OpenAI Agents SDK has no Anthropic"
        " model class of its own.",
        RATE | SERVER,
    )
    table(
        "sdk-history",
        f"One session of {sizes.length} turns through the Anthropic SDK",
        "Every request carries the whole history, so even the floor grows. One session each, so turn 1 is one sample."
        " To keep the run short, one peer takes part: LangGraph in its fastest mode.",
        RATE | ends | SERVER,
    )
