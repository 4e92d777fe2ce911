"""Timers, and calls that a person must approve."""

from collections import Counter
from collections.abc import Mapping
from random import Random
from typing import Any

from quiesce import Event, Handler, Tool, Trigger, Turn, TurnRecord
from quiesce.contracts import control

from .._people import Approvers
from ._jobs import Doing, Job, Part, Program, operation


class Timers(Part):
    """A timer rings once, and not early, if the turn that set it has committed. Otherwise it never does."""

    needs = ("timers",)

    def __init__(self) -> None:
        self._set: dict[str, Job] = {}  # by label
        self._rung = Counter[str]()

    def mounts(self, program: Program) -> list[Any]:
        async def hear(turn: Turn, event: Event) -> None:
            pass

        return [Handler("hear", hear), Trigger("rings", "timers.rang", "hear", "rings-{data.scope}", "{data.scope}")]

    @operation(2)
    async def timer(self, doing: Doing) -> None:
        job = doing.job
        after = doing.chance.choice([0.3, 5, 600])
        data = {**doing.args, "scope": job.scope, "due": doing.turn.now() + after}
        await doing.service(control.Timers).set(doing.turn, job.word + doing.label, "timers.rang", data, after=after)
        self._set[doing.label] = job

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        if record.handler == "hear":
            self._rung[record.event.data["label"]] += 1
            if record.event.time < record.event.data["due"] - 0.001:
                self.story.fail("on_time", f"the timer of {record.event.data['label']} rang early")

    async def check(self) -> None:
        for label, job in self._set.items() if self.story.finished else ():
            ending = self.jobs.endings.get(job.id)
            is_set = ending is not None and ending.status == "committed"
            is_in_doubt = self.jobs.is_erased(job) or ending is None or ending.id in self.jobs.by_turn
            if self._rung[label] > 1 or (self._rung[label] != is_set and not is_in_doubt):
                self.story.fail("timers", f"the timer of {label} rang {self._rung[label]} times")


class Approvals(Part):
    needs = ("approvals", "permissions", "expressions")

    def __init__(self) -> None:
        self.helpers = [Approvers()]

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        config["permissions"] = {"ask": ["refund"]}
        config.setdefault("plugin", {})["approvals"] = {"timeout": chance.choice([5, 3600])}

    def mounts(self, program: Program) -> list[Any]:
        async def refund(turn: Turn, args: Mapping[str, Any]) -> None:
            if ("approves", "refund") not in self.story.outcome.reached:
                self.story.fail("gated", "a refund ran that nobody had approved")
            await self.jobs.act(turn, args)

        return [Tool("refund", refund)]

    @operation(1.5)
    async def refund(self, doing: Doing) -> None:
        await doing.turn.call("refund", doing.args)
