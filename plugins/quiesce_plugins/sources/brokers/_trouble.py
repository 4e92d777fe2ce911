"""Saying what went wrong with a broker."""

from quiesce import LedgerError
from quiesce.contracts.sources import Endpoint


def describe(error: BaseException, endpoint: Endpoint) -> str:
    text = str(error)
    if isinstance(error, LedgerError):  # no fault of the broker's
        return f"the ledger fails: {text}"
    if endpoint.password:
        text = text.replace(endpoint.password, "[secret]")
    if isinstance(error, TimeoutError) and not text:
        text = "it did not answer in time"
    return f"{endpoint.url.partition('?')[0]}: {type(error).__name__}: {text}"
