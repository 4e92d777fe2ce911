"""Copying a session, whole or up to a step inside one of its turns.

The kernel does not know what a step is. The entry point in `quiesce.fork_planners` that is named as the turn's handler
begins, up to a colon, does. It gives the options with which that handler goes on when it is sent the same event again.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from .._kernel import Kernel, core_of
from .._storage._inbox import session_exists
from .._storage._ledger import Batch, enqueue
from .._storage._runtime import Runtime
from .._storage._session import Session, read_turns
from .._values import _json
from .._values._errors import Conflict, InvalidInput
from .._values._installed import entry_points
from .._values._records import SESSION, Delivery, Edge, Head, PastEffect, Progress, Status, TurnRecord
from ._sessions import require_session


class ForkPlan(msgspec.Struct, frozen=True):
    """How a turn would go on from a step. `effects` are those that the original made from there on."""

    effects: list[PastEffect]
    options: dict[str, Any]  # for the new turn's handler


async def plan_fork(
    kernel: Kernel,
    session: str,
    *,
    turn: int | None = None,
    step: int,
    results: Mapping[str, str] | None = None,
    repeat: Collection[str] = (),
) -> ForkPlan:
    """What `fork_session` would do with the same arguments, or the error that it would raise. It changes nothing."""
    turns = await _turns_through(core_of(kernel).runtime, session, turn)
    return await _plan(kernel, session, turns[-1], step, results, repeat)


async def fork_session(
    kernel: Kernel,
    session: str,
    new: str,
    *,
    turn: int | None = None,
    step: int | None = None,
    results: Mapping[str, str] | None = None,
    repeat: Collection[str] = (),
) -> int:
    """Start a new session from a copy of another's log, up to and including `turn`. Returns the turns copied.

    With a `step`, counted from 1, that turn is not copied but queued, to go on from that step. `results` replace those
    of calls before it, by a call's id or its tool's name. A later effect runs again only if `repeat` names its tool.
    """
    core = core_of(kernel)
    runtime = core.runtime
    if step is None and (results or repeat):
        raise InvalidInput("a result can be corrected, or an effect repeated, only in a fork from a step: give one")
    turns = await _turns_through(runtime, session, turn)
    target = await Session(runtime, _json.check_name(new, "a session")).load()
    batch = Batch(expect_logs={SESSION + new: target.version})
    if step is not None:
        original = turns.pop()
        plan = await _plan(kernel, session, original, step, results, repeat)
        delivery = _delivery(runtime, original, plan)
        enqueue(batch, new, delivery)
        if not turns:  # a record moves the version, so that of two forks to one name only one commits
            begun = Progress(target.head, target.version, delivery.id, Status(), runtime.new_id())
            batch.appends.append((SESSION + new, _json.dumps(begun)))
    for record in turns:
        copy = _copy(record, session)
        edge = Edge(Head(target.head.cursor, copy.number, copy.scope), copy)
        batch.appends.append((SESSION + new, _json.dumps(edge)))
    with suppress(Conflict):
        if not await session_exists(runtime.ledger, new):
            await runtime.commit(batch)
            if step is not None:
                core.follow(new)
            return len(turns)
    raise InvalidInput(f'there is already a session "{new}": choose another name')


async def _turns_through(runtime: Runtime, session: str, number: int | None) -> list[TurnRecord]:
    await require_session(runtime, session)
    turns = await read_turns(runtime.ledger, session)
    wanted = [record for record in turns if number is None or record.number <= number]
    if wanted and number in (None, wanted[-1].number):
        return wanted
    ended = turns[-1].number if turns else 0
    if number is not None and 1 <= number < ended:
        raise InvalidInput(f'turn {number} of "{session}" is no longer kept')
    raise InvalidInput(f'session "{session}" has {ended} finished turns, so it cannot be cut at turn {number or 0}')


async def _plan(
    kernel: Kernel,
    session: str,
    record: TurnRecord,
    step: int,
    results: Mapping[str, str] | None,
    repeat: Collection[str],
) -> ForkPlan:
    if type(step) is not int or step < 1:
        raise InvalidInput(f"steps are counted from 1, so there is no step {step!r:.80}")
    if isinstance(repeat, str):
        raise InvalidInput(f"repeat needs a list of tools' names, not {repeat!r:.80}")
    corrected = _json.decode(_json.encode(results or {}, "the results"), dict[str, str], "the results")
    planner = entry_points("quiesce.fork_planners").get(record.handler.partition(":")[0])
    if planner is None:
        raise InvalidInput(
            f'turn {record.number} of "{session}" ran the handler "{record.handler}", which has no steps to go on '
            "from. Fork it without a step, or send its event again."
        )
    plan: ForkPlan = await planner.load()(kernel, session, record, step, corrected, repeat)
    return plan


def _delivery(runtime: Runtime, original: TurnRecord, plan: ForkPlan) -> Delivery:
    event = msgspec.structs.replace(original.event, time=runtime.clock())
    return Delivery(
        runtime.new_id(), event, original.handler, original.scope, options=plan.options, context=original.context
    )


def _copy(record: TurnRecord, session: str) -> TurnRecord:
    """What the turn spent and started stays the original's, or it would be counted, or deleted, twice."""
    home = record.copied_from or session
    return msgspec.structs.replace(record, usage=[], calls=[], children=[], position=0, copied_from=home)
