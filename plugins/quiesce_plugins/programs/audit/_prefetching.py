"""The part of an audit about prefetching: what it has saved here, or what it would save elsewhere."""

import math
from fnmatch import fnmatchcase

import msgspec

from quiesce import InvalidInput, Kernel
from quiesce.cli import show, show_table
from quiesce.contracts.prefetch import Forecast, Prefetcher, RuleReport, TokenCosts
from quiesce.contracts.transcripts import Transcript

_USUAL_READS = ["get*", "list*", "find*", "search*", "read*", "fetch*", "look*", "check_*", "describe*", "view*"]
_SHOWN = 20
_COLUMNS = ["made", "hits", "asked_again", "failed", "wasted_tokens", "saved_calls", "saved_dollars", "rule"]


class Prefetching(msgspec.Struct, omit_defaults=True):
    rules: list[RuleReport] = []
    forecast: Forecast | None = None
    reads: list[str] = []  # the tools that the forecast takes to have no effect
    is_in_dollars: bool = False


async def rules_of(kernel: Kernel) -> Prefetching:
    prefetcher = kernel.mounts.services(Prefetcher).get("prefetcher")
    return Prefetching(await prefetcher.rules() if prefetcher else [])


async def forecast_of(
    kernel: Kernel,
    given: list[Transcript],
    tried: list[Transcript] | None,
    patterns: list[str] | None,
    price: str | None,
) -> Prefetching:
    costs = _costs(price) if price else TokenCosts()
    called = {call.name for each in [*given, *(tried or ())] for message in each.messages for call in message.calls}
    for pattern in patterns or ():
        if not any(fnmatchcase(name, pattern) for name in called):
            raise InvalidInput(f'--reads "{pattern}" fits no tool that these conversations call')
    reads = {name for name in called for pattern in patterns or _USUAL_READS if fnmatchcase(name, pattern)}
    prefetcher = kernel.mounts.services(Prefetcher).get("prefetcher")
    learnt = given if tried else given[::2]
    tried = tried or given[1::2]
    if not (prefetcher and reads and tried):
        return Prefetching()
    forecast = await prefetcher.forecast(learnt, tried, reads.__contains__, costs)
    return Prefetching(forecast=forecast, reads=sorted(reads), is_in_dollars=costs.are_dollars)


def _costs(price: str) -> TokenCosts:
    try:
        uncached, cached, output = (float(each) / 1e6 for each in price.split(","))
    except ValueError:
        uncached = cached = output = math.nan
    if not all(0 <= each < math.inf for each in (uncached, cached, output)):
        raise InvalidInput(f'--price needs three numbers, such as 2,0.5,8, and not "{price:.60}"')
    return TokenCosts(uncached, cached, output, are_dollars=True)


def show_prefetching(found: Prefetching) -> None:
    if found.rules:
        show("\nThese reads are made ahead of the model. Hits, waste and savings are estimates.")
        show_table([*map(msgspec.structs.asdict, found.rules[:_SHOWN])], ["agent", *_COLUMNS])
    forecast = found.forecast
    if forecast is None:
        return
    if not forecast.rules:
        show(f"\nprefetch = true would read nothing ahead, if only these read: {', '.join(found.reads)}. See --reads.")
        return
    show(f"\nWith prefetch = true, after {forecast.learnt_from} conversations, {forecast.tried_on} others would take:")
    live = forecast.live
    prefetched = forecast.prefetched
    cost = "${:.4f}" if found.is_in_dollars else "{:,.0f}"
    figures = [
        ("model calls", "{:,}", live.model_calls, prefetched.model_calls),
        ("input tokens", "{:,}", live.input_tokens, prefetched.input_tokens),
        ("cached bill" if found.is_in_dollars else "cached bill, in tokens", cost, live.cost, prefetched.cost),
    ]
    rows = [
        {"figure": name, "live": form.format(was), "prefetched": form.format(now), "saved": f"{1 - now / was:.0%}"}
        for name, form, was, now in figures
        if was
    ]
    show_table(rows, ["figure", "live", "prefetched", "saved"])
    show(f"That is if the model uses each result that it is given, and these only read: {', '.join(found.reads)}.")
    show_table([*map(msgspec.structs.asdict, forecast.rules[:_SHOWN])], _COLUMNS)
