"""The rules, as `quiesce audit` and the console show them."""

from collections.abc import Mapping

from quiesce.contracts.prefetch import RuleReport

from ._choosing import rate_of
from ._evidence import Evidence


def report(by_agent: Mapping[str, Evidence]) -> list[RuleReport]:
    """Those that have never been used are left out."""
    reports = []
    for agent, evidence in by_agent.items():
        for rule, tally in evidence.rules.items():
            if not (tally.made or tally.failed):
                continue
            taken = 1 - min(tally.asked_again / max(tally.made, 1), 1)  # the share that was not asked for again
            reports.append(
                RuleReport(
                    agent=agent,
                    rule=str(rule),
                    trials=round(tally.trials),
                    rate=round(rate_of(tally), 3),
                    made=round(tally.made),
                    hits=round(tally.hits * taken),
                    asked_again=round(tally.asked_again),
                    failed=round(tally.failed),
                    wasted_tokens=round(tally.wasted_tokens),
                    saved_calls=round(tally.saved_calls * taken),
                    saved_dollars=round(min(tally.saved_dollars * taken, tally.saved_dollars), 6) or None,
                )
            )
    return sorted(reports, key=lambda each: (-each.saved_calls, each.agent, each.rule))
