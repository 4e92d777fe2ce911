"""An SDK's client for a provider's batches, whose errors say whether the provider has certainly done nothing."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from quiesce import CallError
from quiesce.contracts.batches import Declined, NoSuchBatch

from ._sdk import SdkClient

_LEAVES_DOUBT = (408, 409)
_OVERLOADED = 529


@asynccontextmanager
async def batch_client(
    client: SdkClient, key: Callable[[], str], refused: Callable[[Any], CallError]
) -> AsyncIterator[Any]:
    """`refused` reads the SDK's error for a status."""
    try:
        await client.connect(key())
    except CallError as error:
        raise Declined(error) from None
    try:
        yield client.own
    except client.sdk.APIStatusError as error:
        failure = refused(error)
        status = error.status_code
        if status == 404:
            raise NoSuchBatch(failure) from None
        if status == _OVERLOADED or (status < 500 and status not in _LEAVES_DOUBT):
            raise Declined(failure) from None
        raise failure from None
    except client.sdk.APIError as error:
        raise client.unreachable(error) from None
