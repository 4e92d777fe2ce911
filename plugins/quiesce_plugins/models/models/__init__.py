"""Mounts each `[models.NAME]`, through the backend that it names."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from quiesce import Config, InvalidInput, Plugin, Tool, Turn, convert, provide, settings
from quiesce.contracts.batches import BATCH, Batcher, BatchingModel
from quiesce.contracts.limits import Limits
from quiesce.contracts.model import Backend, Meters, Prices, Reply, Request
from quiesce.contracts.names import MODEL_KIND, TOKENS_KIND, model_call
from quiesce.contracts.usage import Rates
from quiesce.lowlevel import AS_WRITTEN
from quiesce.shared.sections import filled_in

from ._batching import offer_batches
from ._marks import without_copied_marks
from ._prices import listed
from ._routing import Lane, Policy, route
from ._unlisted import UnlistedMeters


@settings(top_level=True)
class Settings(msgspec.Struct):
    # A table is filled in once its backend gives the types. Text gives another model a second name, such as a role.
    models: dict[str, Annotated[dict[str, Any], AS_WRITTEN] | str] = {}


class _Prices:
    def __init__(self, config: Config, routes: dict[str, list[Lane]], hosted: Meters | None = None) -> None:
        self._config = config
        self._routes = routes
        self._unpriced = hosted.unpriced if isinstance(hosted, UnlistedMeters) else {}

    async def require(self, model: str | None, needed_by: str) -> None:
        if model in self._unpriced:  # a hosted agent's, whose model is known only from a reply
            problem = f'"{self._unpriced[model]}" has no known price, and {needed_by} limits money'
            raise InvalidInput(f'agent "{model}": {problem}. Give durable() a price=')
        for name in self._routes if model is None else [model]:
            for lane in self._routes.get(name, ()):
                if await lane.lacks_a_price():
                    fix = "Give its dollars for a million tokens, such as: price = { input = 0, output = 0 }"
                    problem = f"has no known price, and {needed_by} limits money. {fix}"
                    raise self._config.error(f"models.{lane.name}", problem)

    async def cost(self, model: str, amounts: Mapping[str, float]) -> float | None:
        lanes = self._routes.get(model)
        if not lanes or await lanes[0].cost() is None:
            return None
        return lanes[0].usual_cost(amounts)

    async def rates(self, model: str) -> Rates:
        lanes = self._routes.get(model)
        return await lanes[0].rates() if lanes else {}


@provide
def meters(limits: Limits | None) -> Meters:
    return UnlistedMeters(limits)


@provide
async def models(
    plugin: Plugin,
    config: Config,
    own: Settings,
    backends: list[Backend],
    limits: Limits | None,
    hosted: Meters,
    batcher: Batcher | None,
) -> AsyncIterator[Prices]:
    known = {backend.name: backend for backend in backends}
    sections = dict(own.models or ({"default": {"backend": "anthropic"}} if "anthropic" in known else {}))
    if "main" in sections:
        sections.setdefault("default", "main")
    lanes: dict[str, Lane] = {}
    routes: dict[str, list[Lane]] = {}

    def lane(name: str, named_by: str) -> Lane:
        for _ in sections:
            name = target if isinstance(target := sections.get(name), str) else name
        if name not in lanes:
            raise config.error(f"models.{named_by}", f'names "{name}", which is not one of: {", ".join(lanes)}.')
        return lanes[name]

    async with AsyncExitStack() as stack:
        for name, section in sections.items():
            if isinstance(section, dict):
                lanes[name] = await _open(stack, config, known, name, section)
                _check_batching(config, batcher, lanes[name], filled_in(config, section["backend"]))
        if batcher:
            offer_batches(plugin, batcher, [*lanes.values()])
        for name in sections:
            first = lane(name, name)
            others = [lane(other, first.name) for other in first.policy.fallback]
            routes[name] = list(dict.fromkeys([first, *others]))
            for call in _calls(name, routes[name], filled_in(config, sections[first.name])):
                plugin.mount(call, fallback=not own.models)  # an implied model gives way to a shared one
        for each in lanes.values():
            each.shared = limits.on_model([name for name in sections if routes[name][0] is each]) if limits else None
            if each.shared and each.shared.counts_money:
                await _Prices(config, {each.name: [each]}).require(each.name, "[[limits]]")
        yield _Prices(config, routes, hosted)


async def _open(
    stack: AsyncExitStack, config: Config, known: dict[str, Backend], name: str, section: dict[str, Any]
) -> Lane:
    options = dict(section)
    where = f"models.{name}"
    backend = known.get(config.parse(str(options.pop("backend", "")), str, f"{where}.backend"))
    if backend is None:
        found = f'has the backend "{section["backend"]}"' if "backend" in section else 'has no key "backend"'
        raise config.error(where, f"{found}. Use one of: {', '.join(known)}.")
    policy = config.parse({key: options.pop(key) for key in Policy.__struct_fields__ if key in options}, Policy, where)
    parsed: Any = config.parse(options, backend.settings, where)
    look_up = None
    if backend.name != "scripted" and isinstance(getattr(parsed, "model", None), str):
        look_up = partial(listed, backend.name, parsed)
    return Lane(name, await stack.enter_async_context(backend.open(parsed)), policy, look_up)


def _check_batching(config: Config, batcher: Batcher | None, lane: Lane, backend: str) -> None:
    batching = lane.policy.batching
    if batching is None:
        return
    where = f"models.{lane.name}"
    if not isinstance(lane.model, BatchingModel):
        problem = f'has "batch", and the backend "{backend}" has no batches. Remove it, or use anthropic or openai.'
        raise config.error(where, problem)
    if batcher is None:
        raise config.error(where, 'has "batch", which needs the plugin "batches". Take that out of "disabled".')
    if batching.deadline <= batching.gather:
        raise config.error(where, 'has a "deadline" that is no longer than its "gather", so every call would go live')


def _calls(name: str, lanes: list[Lane], section: Any) -> Iterator[Tool]:
    async def reply(turn: Turn, request: Request) -> Reply:
        return without_copied_marks(await route(lanes, request, turn), request)

    async def count(turn: Turn, request: Request) -> int:
        return await lanes[0].model.count_tokens(request)

    meta = {"backend": section["backend"], "model": section.get("model") or lanes[0].name}
    address = section.get("base_url") or os.environ.get(f"{section['backend'].upper()}_BASE_URL")
    if address:
        with suppress(ValueError):  # the backend reports an address that is none
            meta["host"] = urlsplit(address).hostname or ""
    if any(lane.policy.batching for lane in lanes):
        meta[BATCH] = True
    yield Tool(
        model_call(name),
        reply,
        "Asks the model for a reply.",
        "none",
        validate=_request,
        kind=MODEL_KIND,
        unpredictable=True,
        meta=meta,
    )
    yield Tool(
        f"tokens:{name}",
        count,
        "Counts the tokens of a request.",
        "none",
        validate=_request,
        kind=TOKENS_KIND,
        unpredictable=True,
    )


def _request(args: dict[str, Any]) -> Any:
    return request if isinstance(request := args.get("request"), Request) else convert(request, Request)
