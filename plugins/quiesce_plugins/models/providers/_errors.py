"""Pydantic AI's errors, as `CallError`s that say whether another attempt or another model could help."""

from pydantic_ai import exceptions

from quiesce import CallError
from quiesce.contracts.model import SAFETY
from quiesce.shared.backends import refusal, status_of

from ._settings import Settings

# It tells these apart by each provider's own codes, which say more than the status does.
_STATUSES = {
    exceptions.ModelContextWindowExceededError: 413,
    exceptions.ModelQuotaExceededError: 402,
    exceptions.ModelAuthenticationError: 401,
    exceptions.ModelNotFoundError: 404,
    exceptions.ModelRateLimitError: 429,
    exceptions.ModelUnavailableError: 503,
    exceptions.ModelServerError: 500,
    exceptions.ModelRequestRejectedError: 400,
}


def explain(error: Exception, settings: Settings, key_variable: str) -> CallError:
    if isinstance(error, (exceptions.ModelTimeoutError, exceptions.ModelRequestTimeout)):
        return CallError(f'"{settings.model}" did not answer in time: see "timeout"', code="timeout")
    if isinstance(error, exceptions.ModelConnectionError):
        return CallError(f'the connection for "{settings.model}" failed: {error}')
    if isinstance(error, exceptions.ModelAPIError):
        status = next((each for kind, each in _STATUSES.items() if isinstance(error, kind)), 0)
        if isinstance(error, exceptions.ModelHTTPError) and status in (0, 400, 401, 500):
            status = error.status_code
        headers = {"retry-after": str(error.retry_after)} if error.retry_after else {}
        said = str(error.body or error.message)
        code = error.provider_error_code or error.provider_error_type or ""
        if code not in said:
            said += f" ({code})"
        return refusal(settings.model, status or status_of(code), said, key_variable=key_variable, headers=headers)
    if isinstance(error, exceptions.ContentFilterError):
        return CallError(f'"{settings.model}" refused: {error.message}'[:600], code=SAFETY, retry=False)
    is_the_requests_fault = isinstance(error, (exceptions.UserError, NotImplementedError))
    return CallError(
        f'"{settings.model}" failed: {type(error).__name__}: {error}'[:600], retry=not is_the_requests_fault
    )
