"""Saying what went wrong with a broker."""

from quiesce.contracts.sources import Endpoint


def describe(error: BaseException, endpoint: Endpoint) -> str:
    text = str(error)
    if endpoint.password:
        text = text.replace(endpoint.password, "[secret]")
    if isinstance(error, TimeoutError) and not text:
        text = "it did not answer in time"
    return f"{endpoint.url.partition('?')[0]}: {type(error).__name__}: {text}"
