"""Looking for a plan that fails, and making it short."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from random import Random

from ._plans import Outcome, Plan, Scenario, Step, draw_plan

_SHRINKING = 20.0  # seconds of CPU, at most
_LONGEST = 24  # steps, past which a plan is not grown
_Offer = tuple[str, str]  # an action and its target


class Steering:
    """Draws plans. It varies those that reached something new, and aims at what has been tried least."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._reached: set[object] = set()
        self._scenario = scenario
        self._chance = Random(seed)
        self._novel: list[tuple[Plan, set[_Offer]]] = []
        self._shortest: dict[_Offer, Plan] = {}  # of the plans that led to each offer
        self._tries = Counter[_Offer]()

    def learn(self, plan: Plan, outcome: Outcome) -> None:
        if not outcome.reached <= self._reached:
            self._reached |= outcome.reached
            self._novel.append((plan, outcome.offers))
        for offer in outcome.offers:
            if offer not in self._shortest or len(plan.steps) < len(self._shortest[offer].steps):
                self._shortest[offer] = plan

    def next_plan(self) -> Plan:
        choice = self._chance.random()
        if not self._novel or choice < 0.2:
            return self._fresh()
        if self._shortest and choice < 0.6:  # with few other faults to get in its way
            step = self._aim(self._shortest)
            plan = self._shortest[step.action, step.target]
            return Plan(plan.seed, (step, *plan.steps))
        return self._varied()

    def _fresh(self) -> Plan:
        return draw_plan(self._scenario, self._chance.randrange(10**6))

    def _aim(self, offers: Iterable[_Offer]) -> Step:
        action, target = min(sorted(offers), key=lambda offer: self._tries[offer] + self._chance.random())
        self._tries[action, target] += 1
        return Step(action, self._chance.randrange(10_000), target)

    def _varied(self) -> Plan:
        chance = self._chance
        plan, offers = self._novel[max(chance.randrange(len(self._novel)) for _ in range(2))]  # the later, the rarer
        steps = list(plan.steps)
        while len(steps) > _LONGEST or (steps and chance.random() < 0.4):
            del steps[chance.randrange(len(steps))]
        if steps and chance.random() < 0.3:  # the same thing twice is where many bugs are
            at = chance.randrange(len(steps))
            steps.insert(chance.choice([at, chance.randint(at, len(steps))]), steps[at])
        added = list(self._fresh().steps[: chance.randrange(3)])
        if offers and chance.random() < 0.6:
            action, target = chance.choice(sorted(offers))
            added.append(Step(action, chance.randrange(10_000), target))
        for step in added:
            steps.insert(chance.randint(0, len(steps)), step)
        return Plan(plan.seed, tuple(steps))


def search(scenario: Scenario, seed: int, go_on: Callable[[Outcome], bool]) -> tuple[Plan, Outcome] | None:
    """Play plans until one fails, or `go_on`, which is shown each outcome, says no."""
    steering = Steering(scenario, seed)
    while True:
        plan = steering.next_plan()
        outcome = scenario.play(plan)
        if outcome.failure:
            return plan, outcome
        steering.learn(plan, outcome)
        if not go_on(outcome):
            return None


def shrink(scenario: Scenario, plan: Plan, outcome: Outcome) -> tuple[Plan, Outcome]:
    """Leave out steps for as long as the plan fails in the same way."""
    assert outcome.failure
    kind = outcome.failure.kind
    deadline = time.process_time() + _SHRINKING
    size = max(len(plan.steps) // 2, 1)
    while size and time.process_time() < deadline:
        before = len(plan.steps)
        for start in _starts(before, size):
            shorter = Plan(plan.seed, plan.steps[:start] + plan.steps[start + size :])
            tried = scenario.play(shorter)
            if tried.failure and tried.failure.kind == kind:
                plan = shorter
                outcome = tried
            if time.process_time() > deadline:
                break
        if size > 1 or len(plan.steps) == before:
            size //= 2
    return plan, outcome


def _starts(length: int, size: int) -> Iterator[int]:
    """From the end, so that a removal does not move those still to come."""
    return reversed(range(0, length, size))


def told(outcome: Outcome, rerun: str) -> str:
    """A failure as people read it."""
    assert outcome.failure
    story = "".join(f"{line}\n" for line in outcome.story)
    return f"{outcome.failure.message}\n\nThe story:\n{story}\nTo see it again: {rerun}"
