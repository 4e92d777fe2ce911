"""What a failure over a network says about an effect: that it did not happen, or that nobody knows."""

from collections.abc import Mapping

from quiesce import CallError, OutcomeUnknown

__all__ = ["failure", "leaves_doubt", "was_sent"]

# A gateway lost the service's answer, or gave up on it. The last two are Cloudflare's.
_FROM_A_GATEWAY = (502, 504, 520, 524)


def leaves_doubt(status: int, headers: Mapping[str, str]) -> bool:
    """Whether a request may have been carried out in spite of this HTTP error.

    Many gateways answer 503 for a request that they have passed on. Only one with Retry-After is taken as a refusal.
    """
    return status in _FROM_A_GATEWAY or (status == 503 and "retry-after" not in map(str.lower, headers))


def was_sent(error: BaseException) -> bool:
    """Whether the server may have received a request on which httpx2 raised this, or which a deadline ended."""
    import httpx2

    unconnected = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError
    return not isinstance(error, (*unconnected, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError))


def failure(message: str, effect: str, *, in_doubt: bool, retry: bool = True, code: str | None = None) -> CallError:
    """The error for a tool to raise. To tell a model that a "once" call in doubt has failed invites a second one."""
    if in_doubt and effect == "once":
        return OutcomeUnknown(f"{message}; outcome unknown: it may have happened, or may still happen")
    return CallError(message, code=code, retry=retry or in_doubt)
