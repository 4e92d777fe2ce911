"""The targets for speed, each against what one run of `bench.py` measured."""

import operator
import statistics
from operator import itemgetter

from plan import HELP, ONCE, QUIESCE, SCRIPTED_RUN, Runner
from report import growth
from tables import number, section

BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def verdict(measured, bound, limit):
    """The last three cells of a row."""
    return [number(measured), f"{bound} {limit:g}", "met" if BOUNDS[bound](measured, limit) else "**missed**"]


def print_targets(results, sizes):
    def median(table, runner, pick):
        runs = results.get(table, {}).get(runner)
        return runs and statistics.median(map(pick, runs))

    def best_default(table, pick, best):
        peers = {runner.name: median(table, runner, pick) for runner in results.get(table, {}) if runner.default}
        return best(peers.items(), key=itemgetter(1), default=("", None))

    def add(name, above, below, bound, limit):
        if above is not None and below:
            rows.append([name, *verdict(above / below, bound, limit)])

    rows, rate, seconds, size = [], itemgetter("turns_per_s"), itemgetter("wall_s"), itemgetter("bytes_stored")
    peer, fastest = best_default("w1", rate, max)
    add(f"W1, times the rate of {peer}", median("w1", QUIESCE, rate), fastest, "at least", 10)
    add(f'W1 with `effect="once"`, times the rate of {peer}', median("w1", ONCE, rate), fastest, "at least", 3)

    add(f"Turn {sizes.length} over turn 1", median("history", QUIESCE, growth), 1, "at most", 1.2)
    stored = median("stored", QUIESCE, size)
    add(f"MB stored for {sizes.length} turns, in a session alone", stored, 1e6, "under", 0.2)

    (peer, fastest), crowd = best_default("crowd", seconds, min), f"{sizes.crowd} sessions at once"
    add(f"{crowd}, times as fast as {peer}", fastest, median("crowd", QUIESCE, seconds), "at least", 20)
    add(f"{crowd}, peak MiB", median("crowd", QUIESCE, itemgetter("peak_rss_mb")), 1, "under", 100)

    peer, fastest = best_default("startup", seconds, min)
    for name in HELP, SCRIPTED_RUN:
        add(f"{name}, over importing {peer}", median("startup", Runner(name, ""), seconds), fastest, "at most", 0.2)

    if rows:
        method = (
            "Medians, against the best of the peers' default durable modes in this run."
            " `make bench-scale` checks linear growth and idle sessions, and `make soak` that nothing grows."
        )
        section("Targets", method, ["", "Measured", "Target", ""], rows)
