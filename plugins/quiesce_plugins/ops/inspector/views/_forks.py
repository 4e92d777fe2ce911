"""Going on from a step: what the original made, the two turns side by side, and a turn as an evaluation case."""

from typing import Annotated, Any

import msgspec

from quiesce import Kernel, admin
from quiesce.contracts.tools import Catalogue, View
from quiesce.shared.cases import from_session
from quiesce.shared.past_effects import repeated_with
from quiesce.shared.steps import fork_point

from .._access import Access
from .._routes import route
from ._sessions import with_open_calls
from ._turns import ended_turn


class _Turn(msgspec.Struct, forbid_unknown_fields=True):
    session: str
    number: Annotated[int, msgspec.Meta(ge=1)]


class _Step(_Turn):
    step: int


class Forks:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @route("GET", "/page/effects", _Step)
    async def effects(self, query: _Step, access: Access) -> Any:
        plan = await admin.plan_fork(self._kernel, query.session, turn=query.number, step=query.step)
        names = {effect.name for effect in plan.effects}
        return {"effects": plan.effects, "reruns": {name: [*repeated_with([name], plan.effects)] for name in names}}

    @route("GET", "/page/side", _Turn)
    async def side(self, query: _Turn, access: Access) -> Any:
        """One of the two turns, which may not have ended."""
        status = await admin.session_status(self._kernel, query.session)
        if status.turn and query.number == status.turns + 1:
            for turn in await admin.unfinished_turns(self._kernel, query.session, limit=1):
                if turn.id == status.turn:
                    shown = msgspec.structs.asdict(with_open_calls(turn)) | {"number": query.number}
                    return {"turn": shown, "details": {"turn": turn.id, "waits": status.waits, "errors": []}}
        record = await ended_turn(self._kernel, query.session, query.number)
        return {"turn": record, "forked": fork_point(record)}

    @route("GET", "/page/case", _Turn)
    async def case(self, query: _Turn, access: Access) -> Any:
        """The conversation up to that turn, as `quiesce cases` gives it."""
        record = await ended_turn(self._kernel, query.session, query.number)
        history = await self._kernel.history(query.session, before=record.position + 1)
        view = View(self._kernel.mounts, record.scope)
        offered = [name for each in view.mounts.services(Catalogue).values() for name in each.offers(view)]
        return from_session(f"{query.session}, turn {query.number}", history, offered)
