"""The two ways in which senders sign a request."""

import base64
import binascii
import hmac
from collections.abc import Mapping

from quiesce import InvalidInput

_TOLERANCE = 300.0  # seconds; an older request may be a replay


def key_from(secret: str, scheme: str) -> bytes:
    if scheme == "github":
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    except (binascii.Error, ValueError):
        raise InvalidInput("a Standard Webhooks secret must be base64, with or without whsec_") from None


def github(key: bytes, headers: Mapping[str, str], body: bytes) -> bool:
    expected = "sha256=" + hmac.digest(key, body, "sha256").hex()
    return hmac.compare_digest(expected.encode(), headers.get("x-hub-signature-256", "").encode())


def standard(key: bytes, headers: Mapping[str, str], body: bytes, now: float) -> bool:
    timestamp = headers.get("webhook-timestamp", "")
    if (
        not (timestamp.isascii() and timestamp.isdigit() and len(timestamp) < 20)
        or abs(now - int(timestamp)) > _TOLERANCE
    ):
        return False
    signed = f"{headers.get('webhook-id', '')}.{timestamp}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256"))
    return any(hmac.compare_digest(expected, given.encode()) for given in headers.get("webhook-signature", "").split())
