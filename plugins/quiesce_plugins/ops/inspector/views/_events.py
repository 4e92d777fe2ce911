"""What has arrived, and where it went."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from quiesce import Event, Trigger, admin, suggest
from quiesce.admin import LoggedEvent
from quiesce.contracts.agent import FILTERED_OPTION

from .._access import Access
from .._routes import Position, route
from ..watching import Deployment, target_of
from ._tracing import Tracer

_SHOWN = 25
_SEARCHED = 1000  # events for one page
_PAGE = 50
_FILTERS = ("when", "cooldown", "rule", "debounce", "batch")


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    q: str = ""
    before: Position | None = None


class Events:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel

    @route("GET", "/page/events", _Search)
    async def events(self, query: _Search, access: Access) -> Any:
        census = await self._deployment.census.get()  # which tells the catalogue of the unfinished sessions
        await self._deployment.catalogue.keep_up()
        triggers = [each for each in await admin.triggers(self._kernel) if access.sees_trigger(each)]
        is_seen = partial(access.sees_event, triggers=triggers)
        found, following = await self._search(query.q.casefold(), query.before, is_seen)
        tracer = Tracer(self._deployment, access, triggers, found)
        await tracer.search(await access.dead_letters())
        return {
            "events": [await _describe(each, triggers, tracer) for each in found],
            "next": following,
            "triggers": [
                self._describe_trigger(each, access) | {"queued": tracer.queued[each.name]} for each in triggers
            ],
            "has_all_queues": tracer.unfinished >= census.backlog if access.sees_all else tracer.has_read_all(),
            "whole": self._deployment.catalogue.is_whole,
        }

    async def _search(
        self, text: str, before: int | None, is_seen: Callable[[Event], bool]
    ) -> tuple[list[LoggedEvent], int | None]:
        found: list[LoggedEvent] = []
        for _ in range(_SEARCHED // _PAGE):
            for each in (page := await admin.events(self._kernel, before=before, limit=_PAGE)):
                if len(found) == _SHOWN:
                    return found, before
                before = each.position
                fits = text in each.event.subject.casefold() or text == each.event.id.casefold()
                if fits and is_seen(each.event):
                    found.append(each)
            if len(page) < _PAGE:
                return found, None
        return found, before

    def _describe_trigger(self, trigger: Trigger, access: Access) -> dict[str, Any]:
        target = target_of(trigger)
        entry = {} if target_of(trigger) is trigger else trigger.options[FILTERED_OPTION]
        return {name: getattr(target, name) for name in ("name", "subject", "handler", "session")} | {
            "filters": {name: entry[name] for name in _FILTERS if entry.get(name)},
            "last": self._deployment.activity.last_firing(trigger.name, access.scopes),
        }


async def _describe(logged: LoggedEvent, triggers: list[Trigger], tracer: Tracer) -> dict[str, Any]:
    routes = await tracer.routes(logged)
    hint = "" if routes else suggest(logged.event.subject, [each.subject for each in triggers])
    return msgspec.structs.asdict(logged) | {"routes": routes, "hint": hint}
