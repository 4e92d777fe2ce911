"""Queue depth, turn latency, conflicts and tokens."""

from contextlib import suppress
from uuid import uuid4

import anyio
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from quiesce import Kernel, LedgerError, admin

_SECONDS = [0.01 * 2**power for power in range(17)]
_TOKENS = [4**power for power in range(14)]


class Metrics:
    def __init__(self, endpoint: str, resource: Resource, interval: float, kernel: Kernel) -> None:
        self._kernel = kernel
        self._interval = interval
        self._depth: list[Observation] = []
        reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{endpoint}/v1/metrics", timeout=3), interval * 1000)
        own = Resource({"service.instance.id": str(uuid4())}).merge(resource)  # or workers' counts would collide
        self._provider = MeterProvider([reader], own, shutdown_on_exit=False)
        meter = self._provider.get_meter("quiesce")
        self.turns = meter.create_histogram("quiesce.turn.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS)
        self.requests = meter.create_histogram(
            "gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=_TOKENS
        )
        meter.create_observable_gauge("quiesce.queue.depth", [lambda _: self._depth], "{turn}")
        meter.create_observable_counter(
            "quiesce.conflicts", [lambda _: [Observation(admin.conflicts(kernel))]], "{attempt}"
        )

    async def watch_queue(self) -> None:
        while True:
            depth = []
            with suppress(LedgerError):  # a gap is truer than a stale figure
                depth = [Observation(await admin.backlog(self._kernel))]
            self._depth = depth
            await anyio.sleep(self._interval)

    def close(self) -> None:
        self._provider.shutdown()
