"""Sends traces and metrics over OTLP. Without an endpoint it imports nothing and mounts no hook."""

from collections.abc import AsyncIterator
from typing import Annotated

import anyio
import anyio.to_thread
import msgspec

from quiesce import InvalidInput, Kernel, Plugin, lifespan, settings
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.tracing import SpanSink


@settings
class Settings(msgspec.Struct):
    endpoint: str | None = None
    service: str = "quiesce"
    content: bool = False
    interval: Annotated[float, msgspec.Meta(gt=0)] = 60.0

    def __post_init__(self) -> None:
        if self.endpoint is not None and not self.endpoint.startswith(("http://", "https://")):
            raise ValueError('"endpoint" must be the URL of an OTLP/HTTP receiver, such as "http://localhost:4318"')


@lifespan
async def export(plugin: Plugin, kernel: Kernel, own: Settings, secrets: Secrets | None) -> AsyncIterator[None]:
    if own.endpoint is None:
        yield
        return
    try:
        from ._metrics import Metrics
        from ._spans import Spans
    except ImportError:
        raise InvalidInput('[plugin.otel] needs an extra: pip install "quiesce[otel]"') from None
    from opentelemetry.sdk.resources import Resource

    from ._hooks import mount_hooks

    if kernel.role == "inspector":
        yield
        return
    resource = Resource.create({"service.name": own.service})
    endpoint = own.endpoint.rstrip("/")
    spans = Spans(endpoint, resource, secrets)
    plugin.mount(spans.sink, name="otel", contract=SpanSink)
    metrics = Metrics(endpoint, resource, own.interval, kernel)
    mount_hooks(plugin, kernel, spans, metrics, own.content)
    if kernel.role == "worker":
        plugin.spawn(metrics.watch_queue)
    try:
        yield
    finally:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(anyio.to_thread.run_sync, spans.close)
                tasks.start_soon(anyio.to_thread.run_sync, metrics.close)
