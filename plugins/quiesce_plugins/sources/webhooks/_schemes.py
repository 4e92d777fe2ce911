"""How each sender signs a request, and where it says what happened and which delivery this is."""

import base64
import hashlib
import hmac
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec

from quiesce import InvalidInput
from quiesce.lowlevel import read_payload
from quiesce.shared.cloudevents import read_cloud_event

from ._settings import FIELD, Route

_TOLERANCE = 300.0  # seconds; an older request may be a replay
_LONGEST_PROBE = 200  # bytes. It has only a token beside its mark.
_MILLISECONDS = 1e11  # as seconds, this would be the year 5138


class Request:
    """`headers` has its names in lower case."""

    def __init__(self, headers: Mapping[str, str], body: bytes, now: float) -> None:
        self.headers = headers
        self.body = body
        self._now = now

    @cached_property
    def data(self) -> Any:
        """JSON, a form's fields, or the JSON in a form's `payload`, which is how GitHub and Slack send some."""
        is_labelled_form = "x-www-form-urlencoded" in self.headers.get("content-type", "")
        is_wrapped = self.body.startswith(b"payload=")
        try:
            if not (is_wrapped or (is_labelled_form and re.match(rb"[\w%.+-]+=", self.body))):
                return msgspec.json.decode(self.body)
            form = dict(parse_qsl(self.body.decode(), keep_blank_values=True))
            return msgspec.json.decode(form["payload"]) if is_wrapped else form
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"the body is not valid JSON: {error}") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.body).hexdigest()

    def text(self, *path: str) -> str:
        """A text or a number in the data, or nothing."""
        value = self.data
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return str(value) if type(value) in (str, int, float) else ""

    def is_fresh(self, timestamp: str) -> bool:
        time = float(timestamp) if re.fullmatch(r"[0-9]{1,16}(\.[0-9]+)?", timestamp) else math.inf
        return abs(self._now - (time / 1000 if time > _MILLISECONDS else time)) <= _TOLERANCE


class Delivery(NamedTuple):
    id: str
    kind: list[str]  # the tokens that follow the route's subject
    data: Any
    headers: Mapping[str, str] = {}


class Scheme(ABC):
    accepted = 202

    def __init__(self, route: Route, secret: str) -> None:
        self._key = secret.encode()

    @abstractmethod
    def is_signed(self, request: Request) -> bool: ...

    @abstractmethod
    def delivery(self, request: Request) -> Delivery: ...

    def is_probe(self, request: Request) -> bool:
        """Whether it is a request that the sender does not sign, and that needs nothing but a 200."""
        return False

    def handshake(self, request: Request) -> Any:
        """The answer to a signed request that only tries the address out, and None for any other."""
        return None

    def receipt(self, id: str) -> Any:
        return {"id": id}

    def _sign(self, prefix: str, request: Request) -> bytes:
        return hmac.digest(self._key, prefix.encode("latin-1") + request.body, "sha256")


def _is_among(expected: str, given: Iterable[str]) -> bool:
    return any(hmac.compare_digest(expected.encode(), each.strip().encode()) for each in given)


class GitHub(Scheme):
    def is_signed(self, request: Request) -> bool:
        return _is_among(f"sha256={self._sign('', request).hex()}", [request.headers.get("x-hub-signature-256", "")])

    def delivery(self, request: Request) -> Delivery:
        kind = [request.headers.get("x-github-event", ""), request.text("action")]
        return Delivery(request.headers.get("x-github-delivery", ""), kind, request.data)


class Standard(Scheme):
    """Standard Webhooks. Svix, which it comes from, sends the same under its own name."""

    def __init__(self, route: Route, secret: str) -> None:
        try:
            self._key = base64.b64decode(secret.removeprefix("whsec_") + "==")
        except ValueError:
            raise InvalidInput("a Standard Webhooks secret must be base64, with or without whsec_") from None

    def is_signed(self, request: Request) -> bool:
        id, timestamp, signatures = self._headers(request)
        expected = "v1," + base64.b64encode(self._sign(f"{id}.{timestamp}.", request)).decode()
        return request.is_fresh(timestamp) and _is_among(expected, signatures.split())

    def delivery(self, request: Request) -> Delivery:
        return Delivery(self._headers(request)[0], request.text("type").split("."), request.data)

    def _headers(self, request: Request) -> list[str]:
        prefix = "webhook" if "webhook-signature" in request.headers else "svix"
        return [request.headers.get(f"{prefix}-{name}", "") for name in ("id", "timestamp", "signature")]


class Stripe(Scheme):
    def is_signed(self, request: Request) -> bool:
        parts = [part.strip() for part in request.headers.get("stripe-signature", "").split(",")]
        timestamp = next((part.removeprefix("t=") for part in parts if part.startswith("t=")), "")
        return request.is_fresh(timestamp) and _is_among(f"v1={self._sign(f'{timestamp}.', request).hex()}", parts)

    def delivery(self, request: Request) -> Delivery:
        return Delivery(request.text("id"), request.text("type").split("."), request.data)


class Slack(Scheme):
    accepted = 200

    def is_signed(self, request: Request) -> bool:
        timestamp = request.headers.get("x-slack-request-timestamp", "")
        expected = f"v0={self._sign(f'v0:{timestamp}:', request).hex()}"
        return request.is_fresh(timestamp) and _is_among(expected, [request.headers.get("x-slack-signature", "")])

    def handshake(self, request: Request) -> Any:
        if request.text("type") == "url_verification":
            return {"challenge": request.text("challenge")}
        return None

    def is_probe(self, request: Request) -> bool:
        return b"ssl_check=1" in request.body.split(b"&") and len(request.body) < _LONGEST_PROBE

    def delivery(self, request: Request) -> Delivery:
        """A retry has its event's id. A command or a button has none, and is never the same twice."""
        command = request.text("command")
        if command:
            kind = ["command", command.removeprefix("/")]
        else:
            kind = [request.text("event", "type") or request.text("type"), request.text("event", "subtype")]
        data = request.data
        if isinstance(data, dict):  # the app's verification token is a secret, and comes with every request
            data = {key: value for key, value in data.items() if key != "token"}
        return Delivery(request.text("event_id") or request.digest, kind, data)

    def receipt(self, id: str) -> None:
        """Slack would show it to whoever typed the command."""


class CloudEvents(Scheme):
    """Its HTTP binding has no signature, and senders give a token."""

    def is_signed(self, request: Request) -> bool:
        kind, _, token = request.headers.get("authorization", "").partition(" ")
        return kind.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), self._key)

    def delivery(self, request: Request) -> Delivery:
        data, added = read_payload(request.body)
        headers = {
            name: unquote(value) for name, value in request.headers.items() if name.startswith(("ce-", "content-"))
        }
        event = read_cloud_event(headers, data)
        if event is None:
            raise InvalidInput("the request is not a CloudEvent")
        id = hashlib.sha256(event.id.encode()).hexdigest()
        return Delivery(id, event.headers["ce-type"].split("."), event.data, added | event.headers)


class Configured(Scheme):
    accepted = 200  # some senders take any other status for a failure

    def __init__(self, route: Route, secret: str) -> None:
        assert route.hmac
        self._key = secret.encode()
        self._how = route.hmac

    def is_signed(self, request: Request) -> bool:
        how = self._how
        before, after = (_fill(part, request).encode() for part in how.signed.split("{body}"))
        digest = hmac.digest(self._key, before + request.body + after, how.algorithm)
        given = request.headers.get(how.header.lower(), "").replace(",", " ").split()
        if how.encoding == "hex":
            matches = _is_among((how.prefix + digest.hex()).lower(), map(str.lower, given))
        else:
            matches = _is_among(how.prefix + base64.b64encode(digest).decode(), given)
        return matches and (how.timestamp is None or request.is_fresh(_fill(how.timestamp, request)))

    def delivery(self, request: Request) -> Delivery:
        how = self._how
        id = _fill(how.id, request) if how.id else _fill(how.timestamp or "", request) + request.digest
        return Delivery(id, re.split(r"[./:]", _fill(how.kind, request)), request.data)


def _fill(template: str, request: Request) -> str:
    def value(field: re.Match[str]) -> str:
        return request.text(*field[2].split(".")) if field[1] == "data" else request.headers.get(field[2].lower(), "")

    return FIELD.sub(value, template)


SCHEMES: dict[str, type[Scheme]] = {
    "github": GitHub,
    "standard": Standard,
    "stripe": Stripe,
    "slack": Slack,
    "hmac": Configured,
    "cloudevents": CloudEvents,
}
