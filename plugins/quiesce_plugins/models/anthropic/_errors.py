"""The SDK's errors, as `CallError`s that say what to do and whether another attempt could help."""

import re
from typing import TYPE_CHECKING

from quiesce import CallError
from quiesce.contracts.model import Busy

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
_OVERFLOW = re.compile(r"(prompt|input) is too long|exceeds? .{0,20}context (limit|window)", re.IGNORECASE)


def explain(error: "APIError", settings: Settings, key: str) -> CallError:
    from anthropic import APIStatusError, APITimeoutError

    host = error.request.url.netloc.decode()
    if isinstance(error, APIStatusError):
        return _refused(error, settings, key)
    if isinstance(error, APITimeoutError):
        return CallError(f'{host} did not answer in time ("timeout" is {settings.timeout:g} s)', code="timeout")
    cause = str(error.__cause__ or "") or error.message
    return CallError(f"the connection to {host} failed: {_quote(cause, key)}")


def _refused(error: "APIStatusError", settings: Settings, key: str) -> CallError:
    status = _STATUSES.get(str(error.type), 500) if error.status_code == 200 else error.status_code
    said = _quote(str(error.api_message or error.message), key)
    request = f" (request {_quote(error.request_id, key)})" if error.request_id else ""
    message = f'"{settings.model}" failed with status {status}: {said}{request}'
    if status in (401, 403):
        return CallError(f"{message}. Check the key in {settings.api_key_env}.", code="credentials", retry=False)
    if status == 404:
        return CallError(f'{message}. Check "model" and "base_url".', retry=False)
    if status == 413 or (status == 400 and _OVERFLOW.search(said)):
        return CallError(message, code="context_overflow", retry=False)
    hopeless = error.response.headers.get("x-should-retry") == "false" and error.status_code != 200
    if status == 429:
        retry = not hopeless and "spend_limit" not in f"{error.error_code}"
        return Busy(message, code="rate_limited", retry=retry, headers=error.response.headers)
    if status in (503, 529):
        return Busy(message, code="overloaded", retry=not hopeless, headers=error.response.headers)
    transient = status in (408, 409) or status >= 500
    return CallError(message, retry=transient and not hopeless)


def _quote(said: str, key: str) -> str:
    """A proxy may answer with a whole page, or repeat the request's headers."""
    return " ".join(said.replace(key, "[the key]").split())[:500]
