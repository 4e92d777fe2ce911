"""The SDK's errors, and those in mid-stream, as `CallError`s."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from quiesce import CallError
from quiesce.shared.backends import refusal

from ._settings import Settings
from ._wire import as_json

if TYPE_CHECKING:
    from openai import APIError

# An error in mid-stream comes with the status 200, so its code or type has to stand for one.
_STATUSES = {
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "server_is_overloaded": 503,
    "context_length_exceeded": 400,
    "failed_to_download_image": 400,
}


def explain(error: "APIError", settings: Settings, key: str) -> CallError:
    from openai import APIConnectionError, APIStatusError, APITimeoutError

    host = error.request.url.netloc.decode()
    if isinstance(error, APITimeoutError):
        return CallError(f'{host} did not answer in time ("timeout" is {settings.timeout:g} s)', code="timeout")
    if isinstance(error, APIConnectionError):
        cause = str(error.__cause__ or "") or error.message
        return CallError(f"the connection to {host} failed: {cause.replace(key, '[the key]')}")
    if isinstance(error, APIStatusError):
        return refused(error.body or error.message, settings, error.status_code, error.response.headers)
    return refused(error.body, settings)


def refused(body: object, settings: Settings, status: int = 0, headers: Mapping[str, str] = {}) -> CallError:
    if isinstance(body, list) and body and isinstance(body[0], dict):  # Gemini's form
        body = body[0].get("error", body)
    details = body if isinstance(body, dict) else {"message": body}
    said, code = str(details.get("message") or as_json(body)), str(details.get("code") or details.get("type") or "")
    if code and not code.isdecimal():
        said += f" ({code})"
    if isinstance(metadata := details.get("metadata"), dict) and (raw := metadata.get("raw")):
        said += f": {metadata.get('provider_name') or 'the provider'} said: {raw}"  # OpenRouter's own says nothing
    status = status or _status_of(code)
    if status == 404 and not settings.address().rstrip("/").endswith("/v1"):
        said += " (a base_url usually ends in /v1)"
    return refusal(settings.model, status, said, key_variable=settings.key_variable, headers=headers)


def _status_of(code: str) -> int:
    if code.isdecimal():
        return int(code)
    return _STATUSES.get(code, 400 if code.startswith(("invalid_", "image_")) else 500)
