"""Reading a CloudEvent, in binary or structured mode, from any transport."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from quiesce import InvalidInput
from quiesce.lowlevel import dump_json

__all__ = ["CloudEvent", "read_cloud_event"]

_PREFIX = re.compile(r"ce[-_]|cloudevents[_:]", re.IGNORECASE)  # of HTTP, Kafka and AMQP. MQTT has none.
_REQUIRED = ("specversion", "id", "source", "type")
_REQUIRED_NAMES = frozenset(_REQUIRED)


class CloudEvent(NamedTuple):
    data: Any
    headers: dict[str, str]  # each attribute, as "ce-NAME"

    @property
    def id(self) -> str:
        """An id is unique only within its source."""
        return f"{self.headers['ce-source']} {self.headers['ce-id']}"


def read_cloud_event(headers: Mapping[str, str], data: Any) -> CloudEvent | None:
    """None if the message is none. `data` is its body, as it has been read."""
    prefixed = {}
    for name, value in headers.items():
        prefix = _PREFIX.match(name)
        if prefix:
            prefixed[name[prefix.end() :].lower()] = value
    if "specversion" in prefixed:
        return _checked(data, prefixed)
    if "specversion" in headers:
        return _checked(data, {name: value for name, value in headers.items() if name.isalnum()})
    is_labelled = any(value.startswith("application/cloudevents") for value in headers.values())
    if isinstance(data, dict) and (is_labelled or data.keys() >= _REQUIRED_NAMES):
        return _structured(data)
    if is_labelled:
        raise InvalidInput("it is labelled as CloudEvents, and is not one event in JSON")
    return None


def _structured(envelope: dict[str, Any]) -> CloudEvent:
    attributes = {}
    for name, value in envelope.items():
        if name not in ("data", "data_base64") and value is not None:
            attributes[name] = value if isinstance(value, str) else dump_json(value).decode()
    if "data_base64" not in envelope:
        return _checked(envelope.get("data"), attributes)
    event = _checked(envelope["data_base64"], attributes)
    event.headers["Quiesce-Encoding"] = "base64"
    return event


def _checked(data: Any, attributes: dict[str, str]) -> CloudEvent:
    for name in _REQUIRED:
        if not attributes.get(name):
            raise InvalidInput(f'it is a CloudEvent with no "{name}"')
    return CloudEvent(data, {f"ce-{name}": value for name, value in attributes.items()})
