"""What a failure over a network says about an effect: that it did not happen, or that nobody knows."""

from collections.abc import Mapping

from quiesce import CallError, OutcomeUnknown

__all__ = ["failure", "leaves_doubt", "was_sent"]


def leaves_doubt(status: int, headers: Mapping[str, str]) -> bool:
    """Whether a request may have been carried out in spite of this HTTP error.

    A server can fail after it has acted, and a gateway after it has passed the request on. Of a server's errors, only a
    501, and a 503 with Retry-After, are taken as refusals.
    """
    if status == 503:
        return "retry-after" not in map(str.lower, headers)
    return status >= 500 and status != 501


def was_sent(error: BaseException) -> bool:
    """Whether the server may have received a request on which httpx2 raised this, or which a deadline ended."""
    import httpx2

    unconnected = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError
    return not isinstance(error, (*unconnected, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError))


def failure(message: str, effect: str, *, in_doubt: bool, retry: bool = True, code: str | None = None) -> CallError:
    """The error for a tool to raise. To tell a model that an effect in doubt has failed invites a second one."""
    if in_doubt and effect != "none":
        told = f"{message}; outcome unknown: it may have happened, or may still happen"
        return OutcomeUnknown(told, retry=effect == "idempotent")
    return CallError(message, code=code, retry=retry or in_doubt)
