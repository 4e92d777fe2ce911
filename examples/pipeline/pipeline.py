"""Planner, coder, tester and reviewer. Each stage is a turn of its own, on any worker, and sees only its own input."""

from typing import Any, TypeVar

import msgspec

from quiesce import Event, Turn, handler, on, provide
from quiesce.contracts.agent import Agent
from quiesce.contracts.control import Children
from quiesce.contracts.stores import Collection, Stores

T = TypeVar("T")


class Plan(msgspec.Struct):
    steps: list[str]


class Code(msgspec.Struct):
    source: str


class Review(msgspec.Struct):
    approved: bool


class Stage(msgspec.Struct):
    work: str
    agent: str
    input: Any
    output: Any = None


WORK = Collection("work", Stage)


@provide
def planner() -> Agent:
    return Agent(name="planner", instructions="Plan the work in a few steps.", tools=[], output=Plan)


@provide
def coder() -> Agent:
    return Agent(name="coder", instructions="Write Python that follows the plan.", tools=[], output=Code)


@provide
def tester() -> Agent:
    return Agent(name="tester", instructions="Write a test for the code.", tools=[], output=Code)


@provide
def reviewer() -> Agent:
    return Agent(name="reviewer", instructions="Review the code and its test.", tools=[], output=Review)


@handler
async def stage(turn: Turn, event: Event, children: Children, stores: Stores) -> Any:
    """Runs one agent, and commits what it made to the store, where it can be seen while the rest goes on."""
    job = event.data_as(Stage)
    job.output = await children.run(turn, f"agent:{job.agent}", job.input)
    stores.open(turn, WORK).put(f"{job.work}-{job.agent}", job)
    return job.output


@on("work.requested", session="work-{data.id}")
async def build(turn: Turn, event: Event, children: Children) -> bool:
    async def run(agent: str, given: Any, output: type[T]) -> T:
        result: T = await children.run(turn, "pipeline.stage", Stage(event.data["id"], agent, given), type=output)
        return result

    plan = await run("planner", event.data["goal"], Plan)
    code = await run("coder", plan, Code)
    test = await run("tester", code, Code)
    review = await run("reviewer", {"code": code.source, "test": test.source}, Review)
    turn.emit("work.finished", {"id": event.data["id"], "approved": review.approved})
    return review.approved
