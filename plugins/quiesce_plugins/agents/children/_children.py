"""Starting children and waiting for them."""

from collections.abc import Sequence
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Committed, Event, Failed, InvalidInput, Kernel, Turn, convert, handler
from quiesce.contracts.context import AGENT, ORIGIN, PROGRAM_DEPTH
from quiesce.contracts.control import JOB_FINISHED
from quiesce.contracts.keys import scope_prefix
from quiesce.contracts.names import agent_handler, agent_of

_JOB = "children.job"


async def run_child(turn: Turn, args: dict[str, Any]) -> Any:
    """A call of its own, so that a child is known by its handler and input whatever order its siblings start in."""
    name, key = args["handler"], f"{scope_prefix(turn.scope)}children/{turn.idempotency_key}"
    await turn.with_context(**{PROGRAM_DEPTH: 0}).send("message", args["data"], handler=name, reply_key=key)
    ending = await turn.wait(key, type=Committed | Failed)
    turn.state.delete(key)
    if isinstance(ending, Failed):
        raise CallError(f'the child "{name}" failed: {ending.error}', retry=False)
    return ending.result.get("output", ending.result["text"]) if agent_of(name) else ending.result


class Family:
    async def run(self, turn: Turn, handler: str, data: Any, *, type: Any = Any) -> Any:
        return await turn.call("child:run", {"handler": handler, "data": data}, type=type)

    async def map(self, turn: Turn, handler: str, inputs: Sequence[Any], *, type: Any = Any) -> list[Any]:
        results: list[Any] = [None] * len(inputs)
        errors: dict[int, CallError] = {}

        async def run_one(index: int) -> None:
            try:
                results[index] = await self.run(turn, handler, inputs[index], type=type)
            except CallError as error:  # the others go on, so that none is left running unseen
                errors[index] = error

        async with anyio.create_task_group() as tasks:
            for index in range(len(inputs)):
                tasks.start_soon(run_one, index)
        if errors:
            raise errors[min(errors)]
        return results

    async def reduce(self, turn: Turn, handler: str, inputs: Sequence[Any], *, fan_in: int = 8, type: Any = Any) -> Any:
        if fan_in < 2 or not inputs:
            raise InvalidInput("reduce needs at least one input, and a fan_in of at least 2")
        while True:
            inputs = await self.map(turn, handler, [inputs[at : at + fan_in] for at in range(0, len(inputs), fan_in)])
            if len(inputs) == 1:
                return convert(inputs[0], type)

    async def start(self, turn: Turn, handler: str, data: Any) -> str:
        # A child inherits its parent's "agent" without being one, and another handler may run an agent in its own turn.
        is_agent = agent_of(turn.handler) or ORIGIN not in turn.context
        job = _Job(handler, data, turn.session, turn.context.get(AGENT) if is_agent else None)
        return await turn.send("jobs.started", job, handler=_JOB)


class _Job(msgspec.Struct):
    handler: str
    data: Any
    session: str
    agent: str | None  # that started it, and is told its outcome


@handler(name=_JOB)
async def finish_job(turn: Turn, event: Event, kernel: Kernel) -> None:
    job = event.data_as(_Job)
    outcome: dict[str, Any] = {"job": turn.id, "session": job.session}
    try:
        outcome["result"] = await Family().run(turn, job.handler, job.data)
    except CallError as error:
        outcome["error"] = str(error)
    turn.emit(JOB_FINISHED, outcome)
    if job.agent and await _started_in(kernel, job.session, turn):
        back = turn.with_context(**{PROGRAM_DEPTH: 0})
        agent = agent_handler(job.agent)
        await back.send(JOB_FINISHED, outcome, handler=agent, session=job.session, key="outcome", optional=True)


async def _started_in(kernel: Kernel, session: str, job: Turn) -> bool:
    """False if the session has been deleted since, even if another now has its name."""
    from quiesce.admin import session_status

    unfinished = (await session_status(kernel, session)).event  # first, since that turn may be about to end
    if unfinished and unfinished.id == job.event.cause:
        return True
    return any((job.session, job.id) in turn.children for turn in await kernel.history(session))
