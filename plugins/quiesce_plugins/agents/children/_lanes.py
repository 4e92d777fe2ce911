"""A map with a limit, or one that stops at a failure. The parent takes no part between its start and its end.

Each lane is a session that runs one child a turn, and then queues its own next turn. A keeper, the parent's child,
waits for the lanes to end. They are numbered after the session of its own child, so they are of the parent's family.
"""

from contextlib import suppress
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Event, Failed, Handler, InvalidInput, Kernel, Permanent, Tool, Trigger, Turn
from quiesce.contracts.names import CHILD_KIND, child_session

from ._endings import ChildEnding, ending_of, outcome_of, own_key, start

_KEEPER = "children.map"
_STARTER = "children.start_lanes"
_LANE = "children.lane"
_MAP = "child:map"
_STOPPED = "child:stopped"
_STOP = "child:stop"
_LEAVE = "child:leave"
_RUNNING = "child:lanes_running"
_FIRST_LOOK = 60.0  # seconds until the keeper sees whether its lanes are still there
_LATEST_LOOK = 6 * 3600.0
_CHUNK = 50  # inputs in one key
_LANES_A_TURN = 200
_FROM_OUTSIDE = -1  # in place of the index of the input that failed


class _Map(msgspec.Struct):
    """Under `keys` are its inputs, its results, "progress", "stop" and "done"."""

    keys: str
    handler: str
    count: int
    lanes: int
    stop: bool


class _Step(msgspec.Struct):
    map: _Map
    index: int = 0  # of the input to run or, for the starter, of the first lane to start
    inputs: list[Any] = []
    context: dict[str, Any] = {}


class _Progress(msgspec.Struct):
    next: int
    lanes: int  # that have not ended


async def run_in_lanes(
    turn: Turn, handler: str, inputs: list[Any], limit: int, stop: bool
) -> tuple[list[Any], int | None]:
    """Each input's result or `CallError`, and the index of the one that stopped the rest, if one did."""
    keys, first = await turn.call(_MAP, {"handler": handler, "inputs": inputs, "limit": limit, "stop": stop})
    endings = await turn.state.scan(f"{keys}/results", type=ChildEnding)
    for key in endings:
        turn.state.delete(key)
    skipped = CallError(f'the map stopped before this child "{handler}" had ended', code="cancelled", retry=False)
    found = [endings.get(f"{keys}/results/{index}") for index in range(len(inputs))]
    outcomes = [outcome_of(handler, ending) if ending else skipped for ending in found]
    return outcomes, None if first == _FROM_OUTSIDE else first


async def _map(turn: Turn, args: dict[str, Any]) -> tuple[str, int]:
    key = own_key(turn)
    inputs = args["inputs"]
    job = _Map(key, args["handler"], len(inputs), min(args["limit"], len(inputs)), args["stop"])
    ending = await ending_of(turn, await start(turn, _KEEPER, _Step(job, inputs=inputs), key), key)
    if isinstance(ending, Failed):
        raise CallError(f'the map over "{job.handler}" failed: {ending.error}', retry=False)
    return key, ending.result


async def _keep(turn: Turn, event: Event) -> int:
    job = event.data_as(_Step).map
    key = f"{job.keys}/started"
    turn.undo(_STOP, {"keys": job.keys})
    starter = await start(turn, _STARTER, event.data, key)
    ending = await ending_of(turn, starter, key)
    if isinstance(ending, Failed):
        raise Permanent(ending.error)
    await _until_lanes_end(turn, job, child_session(starter))
    first: int = await turn.state.get(f"{job.keys}/stop", _FROM_OUTSIDE)
    for name in ("progress", "stop", "done", *(f"inputs/{at}" for at in range(0, job.count, _CHUNK))):
        turn.state.delete(f"{job.keys}/{name}")
    return first


async def _until_lanes_end(turn: Turn, job: _Map, starter: str) -> None:
    """A lane whose turn is cancelled or denied before it begins tells nobody, so the keeper looks now and then."""
    reason = "children", f'{job.count} of "{job.handler}", {job.lanes} at a time'
    patience = _FIRST_LOOK
    while True:
        with suppress(TimeoutError):
            await turn.wait(f"{job.keys}/done", timeout=patience, reason=reason)
            return
        if not await turn.call(_RUNNING, {"starter": starter, "lanes": job.lanes}):
            return
        patience = min(2 * patience, _LATEST_LOOK)


async def _start_lanes(turn: Turn, event: Event) -> None:
    step = event.data_as(_Step)
    job = step.map
    context = step.context or dict(turn.context)
    if step.index == 0:
        turn.state.put(f"{job.keys}/progress", _Progress(job.lanes, job.lanes))
        for at in range(0, job.count, _CHUNK):
            turn.state.put(f"{job.keys}/inputs/{at}", step.inputs[at : at + _CHUNK])
    for index in range(step.index, end := min(step.index + _LANES_A_TURN, job.lanes)):
        _queue(turn, _LANE, f"{turn.session}-{index}", _Step(job, index, context=context))
    if end < job.lanes:
        _queue(turn, _STARTER, turn.session, _Step(job, end, context=context))


def _queue(turn: Turn, handler: str, session: str, step: _Step) -> None:
    """An event with an id keeps its depth, so a lane may be of any length."""
    event = Event("children.next", step, turn.new_id(), turn.now(), turn.event.id, turn.event.depth, turn.scope)
    turn.deliver(Trigger(handler, ">", handler, session, None if turn.scope is None else "{scope}"), event)


class Lanes:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def mounts(self) -> list[Tool | Handler]:
        calls = {_MAP: _map, _STOPPED: _is_stopped, _STOP: self._stop, _LEAVE: _leave, _RUNNING: self._is_running}
        options: dict[str, Any] = {"effect": "none", "kind": CHILD_KIND, "meta": {"local": True}}
        tools = [Tool(name, run, "Part of a map.", **options) for name, run in calls.items()]
        return [*tools, Handler(_KEEPER, _keep), Handler(_STARTER, _start_lanes), Handler(_LANE, self._run_lane)]

    async def _run_lane(self, turn: Turn, event: Event) -> None:
        step = event.data_as(_Step)
        job = step.map
        stop = f"{step.map.keys}/stop"
        turn.undo(_LEAVE, {"keys": job.keys})
        if not await turn.call(_STOPPED, {"keys": job.keys}):  # a call, so that a rerun takes the same path
            ending = await self._run_child(turn.with_context(**step.context), step)
            ending = _store_ending(turn, f"{job.keys}/results/{step.index}", ending)
            if job.stop and isinstance(ending, Failed) and await turn.state.get(stop) is None:
                turn.state.put(stop, step.index)
        progress = await turn.state.get(f"{job.keys}/progress", type=_Progress)
        if progress is None or progress.next == job.count or await turn.state.get(stop) is not None:
            return await _end_lane(turn, job.keys)
        _queue(turn, _LANE, turn.session, _Step(job, progress.next, context=step.context))
        turn.state.put(f"{job.keys}/progress", _Progress(progress.next + 1, progress.lanes))

    async def _run_child(self, turn: Turn, step: _Step) -> ChildEnding:
        job = step.map
        key = own_key(turn)
        offset = step.index % _CHUNK
        chunk = await turn.state.get(f"{job.keys}/inputs/{step.index - offset}")
        if chunk is None:
            raise Permanent("the session that began this map has been deleted")
        child = await start(turn, job.handler, chunk[offset], key)

        async def cancel_on_stop() -> None:
            await turn.wait(f"{job.keys}/stop", reason=("children", "the map to stop"))
            if await self._kernel.get(key, type=msgspec.Raw) is None:  # one that has ended keeps its background jobs
                await self._kernel.cancel(child_session(child), child)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_stop)
            ending = await ending_of(turn, child, key)
            tasks.cancel_scope.cancel()
        return ending

    async def _is_running(self, turn: Turn, args: dict[str, Any]) -> bool:
        from quiesce.admin import session_status

        for session in (args["starter"], *(f"{args['starter']}-{index}" for index in range(args["lanes"]))):
            if (await session_status(self._kernel, session)).turn:
                return True
        return False

    async def _stop(self, turn: Turn, args: dict[str, Any]) -> None:
        """The lanes have ended by now, as all descendants do before an undo call."""
        for key in await self._kernel.scan(args["keys"], type=msgspec.Raw):
            turn.state.delete(key)


def _store_ending(turn: Turn, key: str, ending: ChildEnding) -> ChildEnding:
    """A result that only just fits a value does not fit one together with the rest of its ending."""
    try:
        turn.state.put(key, ending)
    except InvalidInput as error:
        why = f"it ran, and its result cannot be passed on, since {str(error).replace(key, 'its ending')}"
        ending = Failed(ending.turn, ending.session, why, False, ending.usage)
        turn.state.put(key, ending)
    return ending


async def _is_stopped(turn: Turn, args: dict[str, Any]) -> bool:
    return await turn.state.get(f"{args['keys']}/stop") is not None


async def _leave(turn: Turn, args: dict[str, Any]) -> None:
    """A lane that is cancelled stops the map, which would otherwise wait for it for ever."""
    if not await _is_stopped(turn, args):
        turn.state.put(f"{args['keys']}/stop", _FROM_OUTSIDE)
    await _end_lane(turn, args["keys"])


async def _end_lane(turn: Turn, keys: str) -> None:
    progress = await turn.state.get(f"{keys}/progress", _Progress(0, 1), type=_Progress)
    turn.state.put(f"{keys}/progress", _Progress(progress.next, progress.lanes - 1))
    if progress.lanes <= 1:
        turn.state.put(f"{keys}/done", True)
