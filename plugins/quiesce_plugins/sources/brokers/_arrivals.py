"""From a broker's message to an event, or to a dead letter."""

import msgspec

from quiesce import Event, InvalidInput, check_subject
from quiesce.contracts.sources import BrokerMessage
from quiesce.lowlevel import Arrival, digest, read_payload, segment
from quiesce.shared.cloudevents import read_cloud_event

from ._settings import SourceSection

_MOST_KEPT = 16 << 20  # of a message that is too large
_LONGEST_ID = 250


def arrival_of(message: BrokerMessage, section: SourceSection, now: float, fallback_id: str) -> Arrival:
    """`fallback_id` is for a message that has none."""
    data, added = read_payload(message.payload[:_MOST_KEPT])
    subject = section.subject
    if "{" in subject:  # a template, which may not fit
        subject = f"sources.{digest(section.label.encode())}"
    event = Event(subject, data, _id(section, message.id or fallback_id), now, headers=message.headers | added)
    may_repeat = message.id is not None and message.position is None  # a position is stored with its event
    try:
        _check_readable(message, section, data)
        return _as_configured(event, section, may_repeat)
    except InvalidInput as error:
        return Arrival(event, may_repeat, f'a message of the source "{section.label}" cannot be read: {error}')


def _check_readable(message: BrokerMessage, section: SourceSection, data: object) -> None:
    size = len(message.payload)
    if message.problem:
        raise InvalidInput(message.problem)
    if size > section.max_bytes:
        cut = f" Its first {_MOST_KEPT >> 20} MiB are kept." if size > _MOST_KEPT else ""
        raise InvalidInput(f"it takes {size:,} bytes, and max_bytes is {section.max_bytes:,}.{cut}")
    media_type = message.headers.get("content-type", "").partition(";")[0].strip()
    if media_type.endswith("json") and isinstance(data, str) and not _is_json_text(message.payload):
        raise InvalidInput(f"it is labelled {media_type}, and is not JSON that can be stored")


def _is_json_text(payload: bytes) -> bool:
    try:
        msgspec.json.decode(payload, type=str)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def _as_configured(event: Event, section: SourceSection, may_repeat: bool) -> Arrival:
    own_id = None
    cloud = read_cloud_event(event.headers, event.data)
    if cloud:
        event = msgspec.structs.replace(event, data=cloud.data, headers=event.headers | cloud.headers)
        own_id = cloud.id
    if section.id:
        own_id = event.render(section.id)
        if own_id in ("", "null"):  # all such messages would pass for one
            raise InvalidInput(f"its id, {section.id}, is empty")
    if "{" in section.subject:
        event = msgspec.structs.replace(event, subject=check_subject(event.render(section.subject)))
    if own_id is None:
        return Arrival(event, may_repeat)
    return Arrival(msgspec.structs.replace(event, id=_id(section, own_id)), may_repeat=True)


def _id(section: SourceSection, own: str) -> str:
    if len(own) > _LONGEST_ID or not own.isprintable():
        own = digest(own.encode(errors="surrogatepass"))
    return f"{segment(section.label)}:{own}"
