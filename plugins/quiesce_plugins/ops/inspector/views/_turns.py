"""One turn: its timeline, its requests to models, and the events that led to it."""

import difflib
from typing import Annotated, Any

import msgspec

from quiesce import Event, InvalidInput, Kernel, TurnRecord, admin
from quiesce.contracts.client_tools import SUGGEST
from quiesce.contracts.context import ORIGIN
from quiesce.contracts.messages import Text
from quiesce.contracts.names import MODEL_KIND, agent_of, is_program
from quiesce.shared.steps import Step, fork_point, steps_of

from .._access import Access
from .._recorded import RecordedTurn
from .._recordings import BYTES_A_TOKEN, HOW_TO_RECORD, Recorder
from .._routes import route
from ._timeline import attempts, frames

_NEAR = 500  # events that are searched for a cause, unless all are asked for
_TURNS_BACK = 3  # that are searched for the request before


class _Turn(msgspec.Struct, forbid_unknown_fields=True):
    session: str
    number: Annotated[int, msgspec.Meta(ge=1)]


class _Causes(_Turn):
    all_causes: bool = False


class _Request(_Turn):
    call: str
    limit: Annotated[int, msgspec.Meta(ge=1)] = 10


class Turns:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @route("GET", "/page/turn", _Causes)
    async def turn(self, query: _Causes, access: Access) -> Any:
        id, event, scope, record = await self._find(query.session, query.number, access)
        recorded = await RecordedTurn(self._kernel, query.session, scope, query.number).load(id)
        traces = recorded.traces
        calls = frames(recorded.traces)
        asked = [each["id"] for each in calls if each["kind"] == MODEL_KIND and each["id"] in recorded.requests]
        tallies = record.calls if record else []
        kept_out = sum(each.result_bytes * (is_program(each.caller) - is_program(each.name)) for each in tallies)
        committed = traces and record and record.status == "committed"
        origin = traces[-1].context.get(ORIGIN) if traces else None
        return {
            "id": id,
            "record": record,
            "causes": [*await self._causes(event, query.all_causes, access), event],
            "origin": origin if origin and await access.sees_session(origin["session"]) else None,
            "attempts": attempts(traces),
            "frames": calls,
            "context": {
                "requests": [{"frame": call, "tokens": (await recorded.shape(call)).tokens} for call in asked],
                "kept_out": max(kept_out, 0) // BYTES_A_TOKEN,
            },
            "edge": {"writes": traces[-1].writes, "events": traces[-1].events} if committed else None,
            "hint": await self._why_unrecorded(record) if record and not traces else None,
            "steps": [*map(_described, steps_of(record))] if record and agent_of(record.handler) else [],
            "forked": record and fork_point(record),
        }

    async def _causes(self, event: Event, all_causes: bool, access: Access) -> list[Event]:
        chain = await admin.causes(self._kernel, event, within=None if all_causes else _NEAR)
        if access.sees_all:
            return chain
        triggers = await admin.triggers(self._kernel)
        return [each for each in chain if access.sees_event(each, triggers)]

    async def _find(
        self, session: str, number: int, access: Access
    ) -> tuple[str, Event, str | None, TurnRecord | None]:
        status = await access.status(session)
        if status.turn and status.event and number == status.turns + 1:
            return status.turn, status.event, status.scope, None
        record = await ended_turn(self._kernel, session, number)
        return record.id, record.event, status.scope, record

    async def _why_unrecorded(self, record: TurnRecord) -> str:
        if record.copied_from:
            return "A fork copied this turn, and it did not run here."
        if record.handler == SUGGEST:
            return "A request for suggestions is not recorded, since it holds a copy of a user's conversation."
        if record.status == "cancelled" and not (record.log or record.calls):
            return "It was cancelled before it did anything."
        workers = await admin.workers(self._kernel)
        if any(Recorder.__name__ in contracts for worker in workers for contracts in worker.mounts.values()):
            return (
                "This turn has no recording, though the workers record now. It ran before they did, "
                "or its recording has expired or was too large."
            )
        if not workers:
            return "This turn has no recording. No worker is running, so whether they record is not known."
        return f"This turn was not recorded. {HOW_TO_RECORD}"

    @route("GET", "/page/request", _Request)
    async def request(self, query: _Request, access: Access) -> Any:
        scope = (await admin.session_status(self._kernel, query.session)).scope
        recorded = await RecordedTurn(self._kernel, query.session, scope, query.number).load()
        if query.call not in recorded.requests:
            raise InvalidInput(f'turn {query.number} of "{query.session}" has no recording of that request')
        shape = await recorded.shape(query.call)
        before = None if shape.isolated else await self._request_before(query, scope, recorded)
        return {
            "messages": [message for _, message in await recorded.messages(query.call, query.limit)],
            "count": shape.messages,
            "rest": await recorded.rest(query.call),
            "changes": await _changes(*before, recorded, query.call) if before else None,
        }

    async def _request_before(
        self, query: _Request, scope: str | None, recorded: RecordedTurn
    ) -> tuple[RecordedTurn, str] | None:
        """The last one of the same conversation."""
        for number in range(query.number, max(query.number - _TURNS_BACK - 1, 0), -1):
            if number != query.number:
                recorded = await RecordedTurn(self._kernel, query.session, scope, number).load()
            asked = {call.id for trace in recorded.traces for call in trace.calls if call.kind == MODEL_KIND}
            calls = list(recorded.requests)
            for call in reversed(calls[: calls.index(query.call)] if number == query.number else calls):
                if call in asked and not (await recorded.shape(call)).isolated:
                    return recorded, call
        return None


async def ended_turn(kernel: Kernel, session: str, number: int) -> TurnRecord:
    """Raises `InvalidInput` with the reason if there is none."""
    after = await admin.seek_turn(kernel, session, lambda turn: turn.number < number)
    for record in await admin.with_whole_errors(kernel, await kernel.history(session, after=after, limit=1)):
        if record.number == number:
            return record
    status = await admin.session_status(kernel, session)
    if status.state == "empty" and status.version:
        raise InvalidInput(f'session "{session}" has been deleted, erased or has expired, with all its turns')
    if number <= status.turns:
        raise InvalidInput(f'turn {number} of "{session}" is no longer kept: it has expired, or has been erased')
    raise InvalidInput(f'session "{session}" has no turn {number}')


def _described(step: Step) -> dict[str, Any]:
    calls = []
    for each in step.calls:
        result = "".join(part.text for part in each.result.parts if isinstance(part, Text))
        calls.append({"id": each.call.id, "name": each.call.name, "arguments": each.call.arguments, "result": result})
    return {"text": step.reply and step.reply.text[:200], "calls": calls}


async def _changes(earlier: RecordedTurn, earlier_call: str, recorded: RecordedTurn, call: str) -> dict[str, Any]:
    """`added` is None if the earlier messages have not all stayed, as after a compaction or an edit."""
    had = (await earlier.shape(earlier_call)).messages
    added = (await recorded.shape(call)).messages - had
    names = [name for name, _ in await recorded.messages(call, added + 1)] if added >= 0 else []
    old = await earlier.rest(earlier_call)
    new = await recorded.rest(call)
    old_tools, new_tools = ({tool["name"]: tool for tool in rest.get("tools", ())} for rest in (old, new))
    lines = [rest.get("instructions", "").splitlines() for rest in (old, new)]
    return {
        "had": had,
        "added": added if names[added:] == [earlier.requests[earlier_call][0]] else None,
        "instructions": list(difflib.unified_diff(lines[0], lines[1], n=1, lineterm=""))[2:],
        "tools": {
            "added": [name for name in new_tools if name not in old_tools],
            "removed": [name for name in old_tools if name not in new_tools],
            "changed": [name for name, tool in new_tools.items() if old_tools.get(name, tool) != tool],
        },
        "schema": old.get("output_schema") != new.get("output_schema"),
    }
