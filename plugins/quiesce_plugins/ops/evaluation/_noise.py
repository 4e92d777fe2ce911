"""How often luck alone gives a difference as large as the one seen. Both tests are paired by case, and two-sided."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from math import comb
from random import Random

_ROUNDS = 4096
_ROUNDING = 1e-9

Passes = tuple[int, int]  # of so many runs


def chance_of_passes(cases: Sequence[tuple[Passes, Passes]]) -> float:
    """If nothing has changed, a case's passes fall on its earlier and its later runs at random.

    It is exact. With one run on each side it is McNemar's test, and with one case Fisher's.
    """
    totals, seen, expected = {0: 1.0}, 0, 0.0  # the chance of each number of passes among the later runs
    for (passed_before, runs_before), (passed_now, runs_now) in cases:
        passed = passed_before + passed_now
        runs = runs_before + runs_now
        following = defaultdict[int, float](float)
        for later in range(max(0, passed - runs_before), min(passed, runs_now) + 1):
            chance = comb(passed, later) * comb(runs - passed, runs_now - later) / comb(runs, runs_now)
            for total, so_far in totals.items():
                following[total + later] += so_far * chance
        totals = following
        seen = seen + passed_now
        expected = expected + passed * runs_now / runs
    distance = abs(seen - expected) - _ROUNDING
    return min(1.0, sum(chance for total, chance in totals.items() if abs(total - expected) >= distance))


def chance_of_amounts(differences: Sequence[float]) -> float:
    """If nothing has changed, each case's difference is as likely to have the other sign."""
    moved = [each for each in differences if each]
    choose = Random(0).choices
    if 2 ** len(moved) <= _ROUNDS:
        rounds: list[Sequence[int]] = list(product((1, -1), repeat=len(moved)))
    else:
        rounds = [[1] * len(moved), *(choose((1, -1), k=len(moved)) for _ in range(_ROUNDS - 1))]
    seen = abs(sum(moved)) * (1 - _ROUNDING)
    sums = (sum(sign * each for sign, each in zip(signs, moved, strict=True)) for signs in rounds)
    return sum(abs(total) >= seen for total in sums) / len(rounds)
