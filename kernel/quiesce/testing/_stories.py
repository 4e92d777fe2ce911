"""Applications as a scenario: each plan is played as a story, sealed in and with a folder of its own."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from random import Random

from ._application import Application
from ._plans import Outcome, Plan, run_repeatably
from ._seal import sealed
from ._story import Story


class Stories:
    """`build` makes the application for a seed, anew each time. `lengths` are the fewest and the most steps."""

    def __init__(
        self,
        build: Callable[[int], Application],
        lengths: tuple[int, int],
        around: Callable[[Outcome], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._build = build
        self._lengths = lengths
        self._around = around

    def actions(self, seed: int) -> Mapping[str, float]:
        return {name: weight for each in self._build(seed).features for name, weight in each.actions().items()}

    def length(self, chance: Random) -> int:
        return chance.randint(*self._lengths)

    def play(self, plan: Plan) -> Outcome:
        outcome = Outcome()
        application = self._build(plan.seed)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quiesce-story-")))
            story = Story(application, plan.seed, outcome, folder)
            if application.writable is not None:
                stack.enter_context(sealed([folder, *application.writable], lambda tried: story.note_outside(tried)))
            stack.enter_context(self._around(outcome))
            run_repeatably(plan.seed, lambda: story.play(plan))
        return outcome
