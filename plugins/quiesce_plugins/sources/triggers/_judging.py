"""An event's rules are judged in a session of their own, so that any number of events are judged at once."""

import hashlib
from typing import Any

import msgspec

from quiesce import Event, Handler, Kernel, Tool, Trigger, Turn, TurnRecord, hookimpl
from quiesce.contracts.control import JUDGE, OnBehalf
from quiesce.contracts.names import child_session

from ._entry import JUDGED, Entry, literal
from ._judge import judge

DECIDED = "triggers.decided"
_GIVE_UP = "triggers:give_up"


class Case(OnBehalf, frozen=True):
    event: Event
    rules: list[str]


class Decision(msgspec.Struct):
    """With no event, the judge has failed."""

    judge: str
    event: Event | None = None
    verdicts: dict[str, bool] = {}


class Waiter(msgspec.Struct):
    entry: Entry
    session: str
    number: int  # in that session's line


class Docket(msgspec.Struct):
    """Who waits for one judge. It outlasts a judge that fails, whose dead letter may be retried."""

    rules: list[str]
    waiters: list[Waiter] = []
    failed: bool = False


def docket_key(judge_session: str) -> str:
    return f"triggers/dockets/{judge_session}"


def judge_session(event: Event, scope: str | None) -> str:
    return child_session(hashlib.sha256(msgspec.json.encode([event.id, event.time, scope])).hexdigest()[:20])


def text_of(event: Event) -> str:
    return f"{event.subject}\n{msgspec.json.encode(event.data).decode()}"


def pass_on(turn: Turn, handler: str, session: str, data: Any, scope: str | None = None) -> None:
    """An event with an id keeps its depth, so judging takes nothing from a chain's length."""
    event = Event(handler, data, turn.new_id(), turn.now(), turn.event.id, turn.event.depth, scope or turn.scope)
    turn.deliver(Trigger(handler, ">", handler, literal(session), scope and literal(scope)), event)


def giving_up_hook(kernel: Kernel) -> Any:
    """A guard may deny a judge before it has registered its undo call, or deny that call, or its decision."""

    @hookimpl
    async def after_edge(session: str, record: TurnRecord) -> None:
        if record.status == "committed":
            return
        judge = None
        if record.handler == JUDGE:
            judge = session
        elif record.handler == DECIDED and record.event.data_as(Decision).event:
            judge = record.event.data_as(Decision).judge
        docket = judge and await kernel.get(docket_key(judge), type=Docket)
        if judge and docket and not docket.failed:
            await kernel.send(DECIDED, Decision(judge), session=JUDGED)

    return after_edge


def judge_mounts(model: str) -> list[Handler | Tool]:
    async def judge_case(turn: Turn, event: Event) -> None:
        case = event.data_as(Case)
        turn.undo(_GIVE_UP, {"judge": turn.session})
        verdicts = dict(zip(case.rules, await judge(turn, model, case.rules, text_of(case.event)), strict=True))
        pass_on(turn, DECIDED, JUDGED, Decision(turn.session, case.event, verdicts))

    async def give_up(turn: Turn, args: dict[str, Any]) -> None:
        pass_on(turn, DECIDED, JUDGED, Decision(args["judge"]))

    about = "Lets the events behind one that could not be judged go on."
    return [Handler(JUDGE, judge_case), Tool(_GIVE_UP, give_up, about, "none", kind="filter", meta={"local": True})]
