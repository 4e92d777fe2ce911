"""Checks many generated handlers, each with a stop at every point: `make reruns`."""

import argparse
import logging
import sys
import time

from quiesce.testing import Violation, check_reruns

_AT_A_TIME = 25


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--handlers", type=int, default=100_000)
    args = parser.parse_args()
    logging.disable(logging.ERROR)  # the handlers leave loose tasks behind on purpose
    end = args.first + args.handlers
    runs = violations = 0
    for start in range(args.first, end, _AT_A_TIME):
        stop = min(start + _AT_A_TIME, end)
        try:
            runs += check_reruns(range(start, stop))
        except Violation as violation:
            violations += 1
            print(violation, flush=True)
        if stop % 1000 == 0 or stop == end:
            done = f"{stop - args.first:,} handlers, {runs:,} runs, {violations} violations"
            print(f"{done}, {time.process_time():.0f} s of CPU", flush=True)
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
