"""Starting children and waiting for them."""

from collections.abc import Iterable, Sequence
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Event, InvalidInput, Kernel, Turn, convert, handler
from quiesce.contracts.context import AGENT, ORIGIN, PROGRAM_DEPTH, TOOL_CALL
from quiesce.contracts.control import JOB_FINISHED
from quiesce.contracts.keys import scope_prefix
from quiesce.contracts.names import agent_handler, agent_of

from ._endings import ending_of, outcome_of, own_key, start
from ._lanes import run_in_lanes

RUN = "child:run"
START = "child:start"
_JOB = "children.job"


async def run_child(turn: Turn, args: dict[str, Any]) -> Any:
    """A call of its own, so that a child is known by its handler and input whatever order its siblings start in."""
    key = own_key(turn) if turn.version("key") else f"{scope_prefix(turn.scope)}children/{turn.idempotency_key}"
    ending = await ending_of(turn, await start(turn, args["handler"], args["data"], key), key)
    outcome = outcome_of(args["handler"], ending)
    if isinstance(outcome, CallError):
        raise CallError(str(outcome), retry=False)
    return outcome


async def start_child(turn: Turn, args: dict[str, Any]) -> tuple[str, str]:
    return await start(turn, args["handler"], args["data"], key := own_key(turn)), key


class Family:
    async def run(self, turn: Turn, handler: str, data: Any, *, type: Any = Any) -> Any:
        return await turn.call(RUN, {"handler": handler, "data": data}, type=type)

    async def map(
        self,
        turn: Turn,
        handler: str,
        inputs: Sequence[Any],
        *,
        type: Any = Any,
        limit: int | None = None,
        stop: bool = False,
        partial: bool = False,
    ) -> list[Any]:
        _check_map(handler, inputs, limit, has_options=bool(limit or stop or partial))
        inputs = list(inputs)
        stopped_by = None
        if inputs and (limit or stop):
            outcomes, stopped_by = await run_in_lanes(turn, handler, inputs, limit or len(inputs), stop)
        elif turn.version("children.map"):
            outcomes = await self._run_all(turn, handler, inputs)
        else:
            outcomes = await self._run_each(turn, handler, inputs)
        errors = [outcome for outcome in outcomes if isinstance(outcome, CallError)]
        if errors and not partial:
            raise errors[0] if stopped_by is None else outcomes[stopped_by]
        return [each if isinstance(each, CallError) else _as_type(each, type, handler) for each in outcomes]

    async def _run_all(self, turn: Turn, handler: str, inputs: Sequence[Any]) -> list[Any]:
        children = [await turn.call(START, {"handler": handler, "data": data}) for data in inputs]
        # One wait at a time, or each ending would run the turn again. Ids are in no order, so few of these park.
        endings = {child: await ending_of(turn, child, key) for child, key in sorted(children)}
        return [outcome_of(handler, endings[child]) for child, _ in children]

    async def _run_each(self, turn: Turn, handler: str, inputs: Sequence[Any]) -> list[Any]:
        """For a turn whose journal holds a map as one call for each child."""
        outcomes: list[Any] = [None] * len(inputs)

        async def run_one(index: int) -> None:
            try:
                outcomes[index] = await self.run(turn, handler, inputs[index])
            except CallError as error:
                outcomes[index] = error

        async with anyio.create_task_group() as tasks:
            for index in range(len(inputs)):
                tasks.start_soon(run_one, index)
        return outcomes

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
        detached = turn.with_context(**{TOOL_CALL: None})  # no call waits for a job, or for its questions
        return await detached.send("jobs.started", job, handler=_JOB)


def _check_map(handler: str, inputs: Sequence[Any], limit: int | None, *, has_options: bool) -> None:
    if not isinstance(handler, str):
        raise InvalidInput(f'a map needs the name of a handler, such as "shop.pay", not {handler!r:.80}')
    is_text = has_options and isinstance(inputs, str)  # a plain map has always started a child for each letter
    if is_text or not isinstance(inputs, Iterable):
        raise InvalidInput(f"a map needs a list of inputs, not {inputs!r:.80}")
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise InvalidInput(f"the limit of a map must be 1 or more, not {limit!r:.80}")


def _as_type(result: Any, kind: Any, handler: str) -> Any:
    try:
        return result if kind is Any else convert(result, kind)
    except InvalidInput as error:
        raise InvalidInput(f'the result of the child "{handler}" does not fit its type: {error}') from None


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
