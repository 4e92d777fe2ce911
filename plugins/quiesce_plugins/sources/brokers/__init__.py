"""`[[sources]]` and `[[sinks]]`: a broker's messages as events, and events as its messages."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from urllib.parse import urlsplit

import msgspec

from quiesce import Config, InvalidInput, Kernel, Plugin, hookimpl, lifespan, settings
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.secrets import Secrets
from quiesce.contracts.sources import Broker, Endpoint, Lag

from ._settings import Link, SinkSection, SourceSection

# The module of each scheme, which is also the name of its extra.
_BUNDLED = {
    "kafka": "kafka",
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
    "redis": "redis",
    "rediss": "redis",
    "mqtt": "mqtt",
    "mqtts": "mqtt",
    "sqs": "sqs",
}


@settings(top_level=True)
class Settings(msgspec.Struct):
    sources: list[SourceSection] = []
    sinks: list[SinkSection] = []


@lifespan
def start(
    plugin: Plugin, kernel: Kernel, config: Config, own: Settings, secrets: Secrets, provided: list[Broker]
) -> None:
    if not (own.sources or own.sinks) or kernel.role == "client":  # which starts it only to erase
        return
    from ._sink import Sink
    from ._source import Source

    def resolve(
        links: list[SourceSection] | list[SinkSection], link: Link, where: str
    ) -> tuple[Broker, Callable[[], Endpoint]]:
        try:
            if [each.label for each in links].count(link.label) > 1:
                raise InvalidInput(f'has two entries named "{link.label}": give one a "name"')
            endpoint = link.endpoint(secrets)
            return _broker_for(endpoint, provided), partial(link.endpoint, secrets)
        except InvalidInput as error:
            raise config.error(where, str(error)) from None

    for section in own.sources:
        source = Source(plugin, kernel, section, *resolve(own.sources, section, "sources"))
        if kernel.role == "worker":
            plugin.mount(source, name=section.label, contract=Lag)
            plugin.spawn(source.run)
    for entry in own.sinks:
        sink = Sink(plugin, kernel, entry, *resolve(own.sinks, entry, "sinks"))
        sink.mount()
        if kernel.role == "worker":
            plugin.spawn(sink.run)


@hookimpl
async def erase_scope(cleanup: Cleanup, kernel: Kernel) -> None:
    from ._erasure import erase_from_sinks

    await erase_from_sinks(kernel, cleanup)


def _broker_for(endpoint: Endpoint, provided: list[Broker]) -> Broker:
    scheme = urlsplit(endpoint.url).scheme
    for broker in provided:
        if scheme in broker.schemes:
            return broker
    if scheme not in _BUNDLED:
        known = sorted({*_BUNDLED, *(each for broker in provided for each in broker.schemes)})
        raise InvalidInput(f"url must start with one of: {', '.join(f'{each}://' for each in known)}")
    name = _BUNDLED[scheme]
    try:
        bundled: Broker = import_module(f"{__name__}._{name}").BROKER
    except ModuleNotFoundError:
        raise InvalidInput(f"{scheme}:// needs an extra: pip install 'quiesce[{name}]'") from None
    return bundled
