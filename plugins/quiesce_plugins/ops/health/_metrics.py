"""The page that Prometheus scrapes. Only a worker that serves it imports this."""

import logging
from collections.abc import Iterator

import anyio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quiesce import Kernel, LedgerError, TurnRecord, admin
from quiesce.contracts.names import model_of
from quiesce.contracts.sources import Lag
from quiesce.contracts.usage import COST, TOKENS

_PATIENCE = 3.0
_LONGEST_REASON = 200
_REST = 9  # after a census, as many times its length go by before the next, so a large backlog cannot occupy a worker
_USUAL_WAITS = ("approval", "child", "key", "limit", "retry", "time")


class Metrics:
    """Counters are this worker's. Gauges are the deployment's, counted in the background when they are wanted."""

    content_type = CONTENT_TYPE_PLAIN_0_0_4

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._turns = self._counter("turns", "Turns that ended on this worker.", "handler", "status")
        self._tokens = self._counter("tokens", "Tokens of the turns that ended here.", "model", "kind")
        self._cost = self._counter("cost_dollars", "Cost of the turns that ended here.", "call")
        self._lags: dict[str, int] = {}
        self._census: admin.Census | None = None
        self._wanted = anyio.Event()
        self._counted = anyio.Event()
        self._rests_until = 0.0

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"quiesce_{name}", about, labels, registry=None)

    def count(self, record: TurnRecord) -> None:
        self._turns.labels(record.handler, record.status).inc()
        for usage in record.usage:
            model = model_of(usage.call) or usage.call
            for kind in TOKENS:
                if usage.amounts.get(kind, 0) > 0:
                    self._tokens.labels(model, kind.removesuffix("_tokens")).inc(usage.amounts[kind])
            if usage.amounts.get(COST, 0) > 0:
                self._cost.labels(usage.call).inc(usage.amounts[COST])

    async def keep_counting(self) -> None:
        while True:
            await self._wanted.wait()
            began = anyio.current_time()
            try:
                self._census = await admin.census(self._kernel)
            except LedgerError as error:  # a gap is truer than a stale figure
                self._census = None
                logging.getLogger("quiesce").warning("cannot count for /metrics: %s", error)
            self._lags = await self._read_lags()
            self._counted.set()
            self._wanted = anyio.Event()
            self._counted = anyio.Event()
            took = anyio.current_time() - began
            self._rests_until = anyio.current_time() + _REST * took if took > 0.1 else 0.0

    async def _read_lags(self) -> dict[str, int]:
        lags = {}

        async def read(name: str, source: Lag) -> None:
            try:
                lag = await source.lag()
            except Exception as error:  # its own plugin reports the cause
                logging.getLogger("quiesce").info('the lag of "%s" is not known: %s', name, type(error).__name__)
                return
            if lag is not None:
                lags[name] = lag

        with anyio.move_on_after(_PATIENCE / 2):
            async with anyio.create_task_group() as tasks:
                for name, source in self._kernel.mounts.services(Lag).items():
                    tasks.start_soon(read, name, source)
        return lags

    async def page(self) -> bytes:
        if anyio.current_time() >= self._rests_until:
            self._wanted.set()
            with anyio.move_on_after(_PATIENCE):
                await self._counted.wait()
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The registry calls it for each page."""
        for counter in (self._turns, self._tokens, self._cost):
            for family in counter.collect():  # the library's switch for "_created" series would reach the user's too
                family.samples = [sample for sample in family.samples if sample.name.endswith("_total")]
                yield family
        conflicts = admin.conflicts(self._kernel)
        yield CounterMetricFamily("quiesce_conflicts", "Attempts run again for a stale read.", conflicts)
        yield from self._plugin_gauges()
        lags = GaugeMetricFamily("quiesce_source_lag", "Messages that a source has yet to take in.", labels=["source"])
        for name, lag in sorted(self._lags.items()):
            lags.add_metric([name], lag)
        yield lags
        if self._census:
            yield from _gauges(self._census, self._kernel.clock())
            demand = self._census.busy + self._census.unrouted + sum(self._lags.values())
            about = "Busy sessions, unrouted events and the sources' lag: what more workers would help with."
            yield GaugeMetricFamily("quiesce_demand", about, demand)

    def _plugin_gauges(self) -> Iterator[Metric]:
        troubled = [each for each in self._kernel.plugins if each.state in ("degraded", "failed")]
        yield GaugeMetricFamily("quiesce_troubled_plugins", "Plugins that are degraded or failed here.", len(troubled))
        labels = ["plugin", "state", "reason"]
        reasons = GaugeMetricFamily("quiesce_plugin_trouble", "1 for each of those plugins.", labels=labels)
        for each in troubled:
            reasons.add_metric([each.name, each.state, (each.error or "")[:_LONGEST_REASON]], 1)
        yield reasons


def _gauges(census: admin.Census, now: float) -> Iterator[Metric]:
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
        yield GaugeMetricFamily(f"quiesce_{name}", about, value)
    waits = GaugeMetricFamily("quiesce_waiting_sessions", "Sessions that wait, by what for.", labels=["kind"])
    for kind in sorted({*_USUAL_WAITS, *census.waits}):
        waits.add_metric([kind], census.waits.get(kind, 0))
    yield waits
