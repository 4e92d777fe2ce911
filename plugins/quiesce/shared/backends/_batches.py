"""An SDK's client for a provider's batches, whose errors say whether the provider has certainly done nothing."""

import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from quiesce import CallError
from quiesce.contracts.batches import Declined, NoSuchBatch, Result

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


async def read_results(chunks: AsyncIterator[bytes], read: Callable[[Any], Result]) -> AsyncIterator[Result]:
    """Of a file of JSON lines. One that makes no sense is passed over, since the others are paid for."""
    unreadable = 0
    async for line in _lines(chunks):
        try:
            result = read(json.loads(line.decode(errors="replace")))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            unreadable += 1
        else:
            yield result
    if unreadable:
        logging.getLogger("quiesce").warning("%d of the lines in a batch's results cannot be read", unreadable)


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The SDKs' own readers stop at a blank line, or also end a line at U+2028 and its like, which JSON may hold."""
    rest = b""
    async for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        for line in filter(bytes.strip, whole):
            yield line
    if rest.strip():
        yield rest
