"""People who approve, deny and answer, and those who talk to agents. And the clock that rings schedules."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from random import Random
from typing import Any

from quiesce import InvalidInput
from quiesce.admin import SessionStatus
from quiesce.chat import Desk
from quiesce.contracts.control import Question
from quiesce.contracts.names import TIMER, agent_handler, is_child_session

from ._application import Feature, action


def may_be_cancelled(status: SessionStatus) -> bool:
    """The sessions that an operator knows by name. A cancel reaches the others through them."""
    is_helper = status.handler == TIMER or (status.handler or "").startswith("triggers.")
    return not is_helper and not is_child_session(status.name)


class Approvers(Feature):
    """A question is approved in the end, unless a step has denied it or said to let it expire."""

    def __init__(self, weight: float = 1.0) -> None:
        self._weight = weight
        self._next: list[str] = []  # what becomes of the next questions
        self._ignored: set[str] = set()

    def actions(self) -> dict[str, float]:
        return {name: weight * self._weight for name, weight in super().actions().items()}

    @action(1)
    async def approve(self, chance: Random, target: str) -> None:
        await self.story.rest()
        questions = await Desk(self.story.kernel).pending()
        if questions:
            await self._answer(chance.choice(questions), approved=True)

    @action(0.7)
    async def deny(self, chance: Random, target: str) -> None:
        questions = await Desk(self.story.kernel).pending()
        if questions:
            await self._answer(chance.choice(questions), approved=False)
        else:
            self._next.append("deny")

    @action(0.3)
    async def ignore_a_question(self, chance: Random, target: str) -> None:
        self._next.append("ignore")

    async def help_along(self, unfinished: list[SessionStatus], *, is_last_chance: bool) -> bool:
        if not any(wait.kind == "approval" for status in unfinished for wait in status.waits):
            return False
        questions = [each for each in await Desk(self.story.kernel).pending() if each.id not in self._ignored]
        for question in questions:
            for name in ("approve", "deny", "ignore_a_question"):
                self.story.offer(name, "")
            choice = self._next.pop(0) if self._next else "approve"
            if choice == "ignore":
                self.story.tell(f'nobody answers about "{question.tool}" in session "{question.session}"')
                self._ignored.add(question.id)
            else:
                await self._answer(question, approved=choice == "approve")
        return bool(questions)

    async def _answer(self, question: Question, *, approved: bool) -> None:
        answer = None
        verb = "approves" if approved else "denies"
        if approved and question.kind == "question":
            answer = "yes"
            verb = 'answers "yes" to'
        self.story.tell(f'a person {verb} "{question.tool}" in session "{question.session}"')
        self.story.reach(verb, question.tool)
        with suppress(InvalidInput):  # it has expired meanwhile
            await Desk(self.story.kernel).answer(question.id, approved, by="the simulator", answer=answer)


class Talkers(Feature):
    """Messages to the agents that no trigger wakes."""

    def __init__(self, agents: Sequence[str]) -> None:
        self._agents = agents

    def actions(self) -> dict[str, float]:
        return super().actions() if self._agents else {}

    async def begin(self) -> None:
        for agent in self._agents:
            self.story.offer("talk", agent)

    @action(5)
    async def talk(self, chance: Random, target: str) -> None:
        agent = target or chance.choice(self._agents)
        session = f"{agent}-{chance.choice('ab')}"
        self.story.tell(f'someone says "Hello" to the agent "{agent}", in session "{session}"')
        await self.story.kernel.send(agent_handler(agent), "Hello", session=session)


class Schedules(Feature):
    """Each `[[schedules]]` entry rings when a step says so, since a year of occurrences would take too long."""

    def __init__(self, schedules: Sequence[Mapping[str, Any]]) -> None:
        self._schedules = schedules

    def actions(self) -> dict[str, float]:
        return super().actions() if self._schedules else {}

    async def begin(self) -> None:
        for schedule in self._schedules:
            self.story.offer("ring_a_schedule", schedule["name"])

    @action(4)
    async def ring_a_schedule(self, chance: Random, target: str) -> None:
        schedule = chance.choice([each for each in self._schedules if each["name"] == target] or self._schedules)
        if await self.story.rest():
            await self.story.leap(schedule.get("every") or 86400)
        await self._ring(schedule)

    async def help_along(self, unfinished: list[SessionStatus], *, is_last_chance: bool) -> bool:
        if is_last_chance:
            for schedule in self._schedules:
                await self._ring(schedule)
        return is_last_chance and bool(self._schedules)

    async def _ring(self, schedule: Mapping[str, Any]) -> None:
        kernel = self.story.kernel
        time = datetime.fromtimestamp(int(kernel.clock()), UTC).isoformat()
        self.story.tell(f'the schedule "{schedule["name"]}" rings')
        await kernel.emit(schedule["subject"], {**schedule.get("data", {}), "schedule": schedule["name"], "time": time})
