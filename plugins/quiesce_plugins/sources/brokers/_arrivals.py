"""From a broker's message to an event, or to a dead letter."""

from codecs import BOM_UTF8
from functools import cache

import msgspec

from quiesce import Event, InvalidInput, check_subject
from quiesce.contracts.sources import BrokerMessage
from quiesce.lowlevel import Arrival, digest, dump_json, read_payload, segment, well_formed
from quiesce.shared.cloudevents import read_cloud_event

from ._settings import SourceSection

DEPTH = "quiescedepth"  # the attribute by which `worker.max_depth` ends a loop that passes through a broker
_MOST_KEPT = 16 << 20  # of a message that is too large
_LONGEST_ID = 250
_segment = cache(segment)


def arrival_of(message: BrokerMessage, section: SourceSection, now: float, fallback_id: str) -> Arrival:
    """`fallback_id` is for a message that has none."""
    data, added = read_payload(message.payload[:_MOST_KEPT])
    headers = _storable(message.headers) | added if message.headers else added
    subject = section.subject
    if "{" in subject:  # a template, which may not fit
        subject = f"sources.{digest(section.label.encode())}"
    event = Event(subject, data, _id(section, message.id or fallback_id), now, headers=headers)
    may_repeat = message.id is not None and message.position is None  # a position is stored with its event
    try:
        _check_readable(message, section, data)
        return _as_configured(event, section, may_repeat)
    except InvalidInput as error:
        return unreadable(Arrival(event, may_repeat), section, error)


def unreadable(arrival: Arrival, section: SourceSection, error: InvalidInput) -> Arrival:
    """It gets an id of its own, or the mended message would be dropped as a repeat of it."""
    problem = f'a message of the source "{section.label}" cannot be read: {error}'
    content = digest(dump_json([arrival.event.data, well_formed(problem)]))
    event = msgspec.structs.replace(arrival.event, id=f"{arrival.event.id} {content}")
    return arrival._replace(event=event, problem=problem)


def _storable(headers: dict[str, str]) -> dict[str, str]:
    return {well_formed(name): well_formed(value) for name, value in headers.items()}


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
        msgspec.json.decode(payload.removeprefix(BOM_UTF8), type=str)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def _as_configured(event: Event, section: SourceSection, may_repeat: bool) -> Arrival:
    own_id = None
    cloud = read_cloud_event(event.headers, event.data)
    if cloud:
        event = msgspec.structs.replace(event, data=cloud.data, headers=event.headers | cloud.headers)
        own_id = cloud.id
        depth = cloud.headers.get(f"ce-{DEPTH}", "")
        if depth.isdecimal() and len(depth) < 10:
            event = msgspec.structs.replace(event, depth=int(depth) + 1)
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
    return f"{_segment(section.label)}:{own}"
