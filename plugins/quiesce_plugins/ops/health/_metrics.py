"""The page that Prometheus scrapes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import anyio

from quiesce import Kernel, LedgerError, TurnRecord
from quiesce.contracts.names import model_of
from quiesce.contracts.usage import COST, TOKENS

if TYPE_CHECKING:
    from quiesce.admin import Census

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE = 3.0
_REST = 9  # after a census, as many times its length go by before the next, so a large backlog cannot occupy a worker
_USUAL_WAITS = ("approval", "child", "key", "limit", "retry", "time")
Series = Mapping[tuple[str, ...], float]


class Metrics:
    """Counters are this worker's. Gauges are the deployment's, counted in the background when they are wanted."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._turns, self._tokens, self._cost = (defaultdict[tuple[str, ...], float](int) for _ in range(3))
        self._census: Census | None = None
        self._wanted, self._counted = anyio.Event(), anyio.Event()
        self._rests_until = 0.0

    def count(self, record: TurnRecord) -> None:
        self._turns[record.handler, record.status] += 1
        for usage in record.usage:
            for kind in TOKENS:
                if tokens := usage.amounts.get(kind):
                    self._tokens[model_of(usage.call) or usage.call, kind.removesuffix("_tokens")] += tokens
            if usage.amounts.get(COST):
                self._cost[(usage.call,)] += usage.amounts[COST]

    async def keep_counting(self) -> None:
        from quiesce import admin

        while True:
            await self._wanted.wait()
            began = anyio.current_time()
            try:
                self._census = await admin.census(self._kernel)
            except LedgerError as error:  # a gap is truer than a stale figure
                self._census = None
                logging.getLogger("quiesce").warning("cannot count for /metrics: %s", error)
            self._counted.set()
            self._wanted, self._counted = anyio.Event(), anyio.Event()
            took = anyio.current_time() - began
            self._rests_until = anyio.current_time() + _REST * took if took > 0.1 else 0.0

    async def page(self) -> str:
        from quiesce import admin

        if anyio.current_time() >= self._rests_until:
            self._wanted.set()
            with anyio.move_on_after(_PATIENCE):
                await self._counted.wait()
        lines = [
            *_family("turns_total", "Turns that ended on this worker.", self._turns, "handler", "status"),
            *_family("conflicts_total", "Attempts run again for a stale read.", {(): admin.conflicts(self._kernel)}),
            *_family("tokens_total", "Tokens of the turns that ended here.", self._tokens, "model", "kind"),
            *_family("cost_dollars_total", "Cost of the turns that ended here.", self._cost, "call"),
            *(_gauges(self._census, self._kernel.clock()) if self._census else ()),
        ]
        return "".join(f"{line}\n" for line in lines)


def _gauges(census: "Census", now: float) -> Iterator[str]:
    def age(time: float | None) -> float:
        return 0.0 if time is None else round(max(now - time, 0.0), 3)

    for name, about, value in (
        ("workers", "Workers that are alive.", census.workers),
        ("unrouted_events", "Events that await routing.", census.unrouted),
        ("backlog_turns", "Turns that have not ended.", census.backlog),
        ("busy_sessions", "Sessions whose turn runs or needs a worker.", census.busy),
        ("oldest_turn_age_seconds", "Age of the oldest turn that has not ended.", age(census.oldest_turn)),
        ("oldest_busy_turn_age_seconds", "Age of the oldest that waits for nothing.", age(census.oldest_busy)),
        ("dead_letters", "Turns that failed for good.", census.dead_letters),
        ("census_age_seconds", "Time since these gauges were counted.", age(census.time)),
    ):
        yield from _family(name, about, {(): value})
    waits: Series = {(kind,): count for kind, count in (dict.fromkeys(_USUAL_WAITS, 0) | census.waits).items()}
    yield from _family("waiting_sessions", "Sessions that wait, by what for.", waits, "kind")


def _family(name: str, about: str, series: Series, *labels: str) -> Iterator[str]:
    yield f"# HELP quiesce_{name} {about}"
    yield f"# TYPE quiesce_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    for values, amount in sorted(series.items()):
        pairs = ",".join(f'{label}="{_escaped(value)}"' for label, value in zip(labels, values, strict=True))
        yield f"quiesce_{name}{pairs and f'{{{pairs}}}'} {amount}"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
