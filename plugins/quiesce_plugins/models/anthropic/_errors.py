"""The API's errors, as `CallError`s that say what to do and whether another attempt could help."""

from typing import TYPE_CHECKING

from quiesce import CallError
from quiesce.shared.backends import refusal, status_of

from ._settings import Settings

if TYPE_CHECKING:
    from anthropic import APIStatusError


def refused(error: "APIStatusError", settings: Settings) -> CallError:
    said = str(error.api_message or error.message)
    said += f" ({error.error_code})" if error.error_code else ""
    said += f" (request {error.request_id})" if error.request_id else ""
    if error.status_code == 200:  # in mid-stream
        return failed(str(error.type or ""), said, settings)
    headers = error.response.headers
    return refusal(settings.model, error.status_code, said, key_variable=settings.api_key_env, headers=headers)


def failed(kind: str, said: str, settings: Settings) -> CallError:
    """For an error that comes with no status of its own: in mid-stream, or in a batch."""
    return refusal(settings.model, status_of(kind), f"{said} ({kind})", key_variable=settings.api_key_env)
