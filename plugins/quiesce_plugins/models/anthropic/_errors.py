"""The SDK's errors, as `CallError`s that say what to do and whether another attempt could help."""

from typing import TYPE_CHECKING

from quiesce import CallError
from quiesce.shared.backends import refusal

from ._settings import Settings

if TYPE_CHECKING:
    from anthropic import APIError, APIStatusError

# An error in mid-stream comes with the status 200, so its type has to stand for one.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


def explain(error: "APIError", settings: Settings, key: str) -> CallError:
    from anthropic import APIStatusError, APITimeoutError

    host = error.request.url.netloc.decode()
    if isinstance(error, APIStatusError):
        return _refused(error, settings)
    if isinstance(error, APITimeoutError):
        return CallError(f'{host} did not answer in time ("timeout" is {settings.timeout:g} s)', code="timeout")
    cause = str(error.__cause__ or "") or error.message
    return CallError(f"the connection to {host} failed: {cause.replace(key, '[the key]')}")


def _refused(error: "APIStatusError", settings: Settings) -> CallError:
    said = str(error.api_message or error.message)
    said += f" ({error.error_code})" if error.error_code else ""
    said += f" (request {error.request_id})" if error.request_id else ""
    if error.status_code == 200:
        return refusal(settings.model, _STATUSES.get(str(error.type), 500), said, key_variable=settings.api_key_env)
    headers = error.response.headers
    return refusal(settings.model, error.status_code, said, key_variable=settings.api_key_env, headers=headers)
