"""A server's errors, in mid-stream too, as `CallError`s."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from quiesce import CallError
from quiesce.shared.backends import refusal, status_of

from ._settings import Settings
from ._wire import as_json

if TYPE_CHECKING:
    from openai import APIStatusError


def refused_with_status(error: "APIStatusError", settings: Settings) -> CallError:
    return refused(error.body or error.message, settings, error.status_code, error.response.headers)


def refused(body: object, settings: Settings, status: int = 0, headers: Mapping[str, str] = {}) -> CallError:
    if isinstance(body, list) and body and isinstance(body[0], dict):  # Gemini's form
        body = body[0].get("error", body)
    details = body if isinstance(body, dict) else {"message": body}
    said = str(details.get("message") or as_json(body))
    code = str(details.get("code") or details.get("type") or "")
    if code and not code.isdecimal():
        said += f" ({code})"
    metadata = details.get("metadata")
    if isinstance(metadata, dict) and (raw := metadata.get("raw")):
        said += f": {metadata.get('provider_name') or 'the provider'} said: {raw}"  # OpenRouter's own says nothing
    status = status or status_of(code) or status_of(str(details.get("type") or code))
    if status == 404 and not settings.address().rstrip("/").endswith("/v1"):
        said += " (a base_url usually ends in /v1)"
    return refusal(settings.model, status, said, key_variable=settings.key_variable, headers=headers)
